"""From a recipe and paths to checked training and validation sets."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from vtgfast.data.dataset import Dataset, hold_out, without_lost_windows
from vtgfast.data.features.arrays import Features, Source
from vtgfast.data.features.rates import stated_rate
from vtgfast.data.features.videos import VideoFeatures, each_stream, first_spellings, open_features
from vtgfast.data.held import HeldQueries, HeldSources, read_labels
from vtgfast.data.labels.query import Query
from vtgfast.data.sources import Sources
from vtgfast.data.synthetic import write_synthetic
from vtgfast.data.text.interface import GivenText, NoText, Text, is_hub_name, kind_of, text_source
from vtgfast.data.text.loading import load_tokens, store_encoder
from vtgfast.data.text.words import PADDING, TextOptions, Vocabulary
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.runs.domains import of_domain
from vtgfast.runs.recipe import Recipe
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike, absolute_path, each_path

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
HELD_OUT = 0.1


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Dataset
    val: Dataset
    text: Text
    text_source: str | Source | None  # --text, or the encoder of a store


@dataclasses.dataclass(frozen=True)
class KnownText:
    """How the run that is fine-tuned read its queries."""

    vocabulary: Vocabulary | None = None
    encoder: str | None = None


def given_sources(
    train: PathLike | Iterable[Query] | None,
    val: PathLike | Iterable[Query] | None,
    features: Features | Sequence[Features],
    text: GivenText | None,
    fps: float | None,
    durations: PathLike | Sequence[PathLike] = (),
) -> Sources | HeldSources | None:
    """The data that the arguments name, with absolute paths; None if they name none."""
    streams = tuple(
        os.path.join(os.getcwd(), one) if isinstance(one, str | os.PathLike) else one
        for one in each_stream(features)
    )
    tables = tuple(map(absolute_path, each_path(durations)))
    if train is None and val is None and not streams and not tables and text is None and fps is None:
        return None
    if train is None or not streams:
        raise InputError("your own data needs both --train and --features")
    if isinstance(words := text_source(text), str) and not is_hub_name(words):
        words = absolute_path(words)
    held = HeldSources(
        _labels(train, "train"), streams, None if val is None else _labels(val, "val"), words, fps, tables
    )
    in_files = all(isinstance(part, str | None) for part in (held.train, held.val, words, *streams))
    return Sources(**vars(held)) if in_files else held


def _labels(given: PathLike | Iterable[Query], name: str) -> str | HeldQueries:
    return absolute_path(given) if isinstance(given, str | os.PathLike) else HeldQueries(name, tuple(given))


def synthetic_sources(folder: Path, recipe: Recipe) -> Sources:
    """Write a synthetic set with the recipe's shape and labels."""
    return write_synthetic(
        folder, recipe.synthetic, PROTOCOLS[recipe.protocol].ratings, recipe.domain or None
    )


def load_data(
    sources: Sources | HeldSources, recipe: Recipe, device: torch.device = CPU, known: KnownText | None = None
) -> Splits:
    """Read and check everything, so that no file can stop the run later."""
    protocol = PROTOCOLS[recipe.protocol]

    def read(labels: str | HeldQueries) -> list[Query]:
        return of_domain(read_labels(labels, protocol.ratings, sources.durations), recipe.domain, str(labels))

    train, val = read(sources.train), None if sources.val is None else read(sources.val)
    streams = open_features(sources.features, layered=recipe.features.layers > 0)
    train, val = _split(train, val, streams[0], recipe)
    # Rated clips have no times, so any rate will do.
    fps = stated_rate(sources.fps, streams) or (None if protocol.windows else 1.0)
    videos = VideoFeatures(streams, train + val, recipe.features, fps)
    _report_layers(videos)
    if protocol.windows and not recipe.features.follows_durations:
        train, val = (
            [dataclasses.replace(q, duration=videos.duration(q)) for q in part] for part in (train, val)
        )
        train = _long_enough(train, recipe.min_duration)
    if not recipe.features.pad:
        train = without_lost_windows(train, videos)

    text: Text
    known = known or KnownText()
    source = None
    if recipe.model.reads_text:
        source = sources.text or (None if known.vocabulary else store_encoder(streams) or known.encoder)
    glove = None if source is None else str(source)
    if not recipe.model.reads_text:
        text = NoText()
    elif known.vocabulary and kind_of(source) == "words":
        text = _extended_vocabulary(known.vocabulary, train, val, glove, recipe.text)
    elif source is None or kind_of(source) == "words":
        text = Vocabulary.build(train, val, glove, recipe.text)
    elif recipe.text.pad:
        raise InputError(f"text.pad needs word vectors, not {source}; give a GloVe file as --text")
    else:
        text = load_tokens(source, train + val, videos, device)
    datasets = [Dataset(queries, videos, text, recipe.text) for queries in (train, val)]
    datasets[0].report_labels(training=True)
    datasets[1].report_labels(training=False)
    return Splits(datasets[0], datasets[1], text, source)


def _extended_vocabulary(
    known: Vocabulary, train: list[Query], val: list[Query], glove: str | None, options: TextOptions
) -> Vocabulary:
    """The known words as they are, and after them the new ones that can be given a vector."""
    words, vectors = list(known.words), [known.vectors]
    if glove is not None:
        known.extended(train + val, glove)  # refuses vectors of another kind
    if glove is not None or not known.from_glove:
        fresh, seen = Vocabulary.build(train, val, glove, options), set(words)
        rows = [row for row, word in enumerate(fresh.words) if word not in seen]
        words += [fresh.words[row] for row in rows]
        vectors.append(fresh.vectors[rows])
    if options.pad and PADDING not in words:
        raise InputError("text.pad needs a vector that --init lacks; give its GloVe file as --text")
    return Vocabulary(words, np.vstack(vectors), known.from_glove, options)


def _split(
    train: list[Query], val: list[Query] | None, stream: Source, recipe: Recipe
) -> tuple[list[Query], list[Query]]:
    # A video too short to train on need have no features.
    needed = [query for query in train if (query.duration or math.inf) >= recipe.min_duration] + (val or [])
    same = {query.vid: query.vid for query in train} | first_spellings(needed, stream)
    if val is None:
        train, val = hold_out(train, HELD_OUT, recipe.seed, same)
    elif shared := {same[query.vid] for query in train} & {same[query.vid] for query in val}:
        log.warning("videos in both --train and --val, which flatters the scores: %d", len(shared))
    return _long_enough(train, recipe.min_duration), val


def _report_layers(videos: VideoFeatures) -> None:
    wanted = videos.options.layers
    if wanted and not videos.grid:
        log.info("the features have one vector a frame, not the recipe's %d layers of tokens", wanted)
    for source in videos.sources:
        if not wanted and source.encoding and source.encoding.layers:
            log.info(
                "%s: its %d layers go unused, as features.layers is 0", source.title, source.encoding.layers
            )


def _long_enough(queries: list[Query], seconds: float) -> list[Query]:
    kept = [query for query in queries if (query.duration or seconds) >= seconds]
    if not kept:
        raise InputError(f"{queries[0].where}: every video is shorter than min_duration, {seconds:g} s")
    if len(kept) < len(queries):
        log.warning(
            "training queries skipped, their video being under %g s: %d", seconds, len(queries) - len(kept)
        )
    return kept
