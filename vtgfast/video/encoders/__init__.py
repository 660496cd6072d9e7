"""Encoders of pictures and sentences. Another one is a new file here, with a subclass of `Encoder`."""

import importlib
import inspect
import os
import pkgutil
from collections.abc import Sequence

import torch

from vtgfast.data.features.store import Encoding, is_gone
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike
from vtgfast.video.encoders.interface import Encoder as Encoder

DEFAULT_ENCODER = "google/siglip-base-patch16-224"


def open_encoder(name: PathLike, device: torch.device) -> Encoder:
    """The encoder called `name`, from the class of the highest priority that accepts it."""
    name, classes = os.fspath(name), []
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        classes += [
            kind for _, kind in inspect.getmembers(importlib.import_module(found.name), inspect.isclass)
        ]
    for kind in sorted(
        (kind for kind in classes if issubclass(kind, Encoder)), key=lambda kind: -kind.priority
    ):
        if not inspect.isabstract(kind) and kind.accepts(name, device):
            return kind(name, device)
    raise InputError(f"--encoder {name}: no such folder, nor an OWNER/NAME on the Hugging Face hub")


def recorded_encoder(encodings: Sequence[Encoding]) -> str:
    """The first name that still leads to the encoder that they share."""
    for encoding in encodings:
        if not is_gone(encoding.encoder):
            return encoding.encoder
    raise InputError(f"the encoder is no longer in {encodings[0].encoder}; give its place as --encoder")
