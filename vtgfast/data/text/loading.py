"""Token vectors from wherever --text says that they are."""

from collections.abc import Sequence

import torch

from vtgfast.data.features.arrays.source import Source
from vtgfast.data.features.videos import VideoFeatures
from vtgfast.data.labels.query import Query
from vtgfast.data.text.encoder import encode_tokens
from vtgfast.data.text.interface import kind_of
from vtgfast.data.text.tokens import Tokens, read_tokens
from vtgfast.utils.errors import InputError


def load_tokens(
    source: str | Source, queries: Sequence[Query], videos: VideoFeatures, device: torch.device
) -> Tokens:
    """From files or an encoder, with as many layers as the videos have."""
    layers = videos.grid[0] if videos.grid else 0
    if kind_of(source) == "encoder":
        return encode_tokens(str(source), queries, layers, device)
    return read_tokens(source, queries, layers)


def store_encoder(streams: Sequence[Source]) -> str | None:
    """The encoder of the first store among the streams, which stands in for --text."""
    for stream in streams:
        if stream.encoding:
            if kind_of(encoder := stream.encoding.encoder) != "encoder":
                raise InputError(
                    f"{stream.title}: its encoder is no longer in {encoder}; give its place as --text"
                )
            return encoder
    return None
