"""From a recipe and paths to checked data and a model that is ready for its first step."""

import copy
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from vtgfast.data.batch import Batch
from vtgfast.data.dataset import Dataset, hold_out
from vtgfast.data.encoder import encode_tokens
from vtgfast.data.errors import InputError
from vtgfast.data.features import FeatureStore
from vtgfast.data.files import PathLike
from vtgfast.data.queries import Query, read_queries
from vtgfast.data.sources import Sources
from vtgfast.data.synthetic import write_synthetic
from vtgfast.data.text import Text, is_hub_name, kind_of
from vtgfast.data.tokens import Tokens, read_tokens
from vtgfast.data.words import Vocabulary
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.training.domains import of_domain
from vtgfast.training.recipe import Recipe
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
HELD_OUT = 0.1
CALIBRATION_QUERIES = 4096


@dataclasses.dataclass(frozen=True)
class Data:
    train: Dataset
    val: Dataset
    text: Text


def as_paths(paths: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    return (os.fspath(paths),) if isinstance(paths, str | os.PathLike) else tuple(os.fspath(p) for p in paths)


def given_sources(
    train: PathLike | None,
    val: PathLike | None,
    features: PathLike | Sequence[PathLike],
    text: PathLike | None,
    fps: float | None,
) -> Sources | None:
    """The data that the arguments name, with absolute paths; None if they name none."""
    folders = tuple(os.path.join(os.getcwd(), path) for path in as_paths(features))
    if train is None and val is None and not folders and text is None and fps is None:
        return None
    if train is None or not folders:
        raise InputError("your own data needs both --train and --features")
    if text is not None:
        text = os.fspath(text) if is_hub_name(os.fspath(text)) else os.path.abspath(text)
    return Sources(os.path.abspath(train), folders, None if val is None else os.path.abspath(val), text, fps)


def synthetic_sources(folder: Path, recipe: Recipe) -> Sources:
    """Write a synthetic set with the recipe's shape and labels."""
    return write_synthetic(
        folder, recipe.synthetic, PROTOCOLS[recipe.protocol].ratings, recipe.domain or None
    )


def load_tokens(source: str, queries: Sequence[Query], store: FeatureStore, device: torch.device) -> Tokens:
    """From files or an encoder, with as many layers as the videos have."""
    layers = store.grid[0] if store.grid else 0
    if kind_of(source) == "encoder":
        return encode_tokens(source, queries, layers, device)
    return read_tokens(source, queries, layers)


def load_data(sources: Sources, recipe: Recipe, device: torch.device = CPU) -> Data:
    """Read and check everything, so that no file can stop the run later."""
    protocol = PROTOCOLS[recipe.protocol]

    def read(path: str) -> list[Query]:
        return of_domain(read_queries(path, ratings=protocol.ratings), recipe.domain, path)

    train = read(sources.train)
    if sources.val is None:
        train, val = hold_out(train, HELD_OUT, recipe.seed)
    else:
        val = read(sources.val)
        if shared := {query.vid for query in train} & {query.vid for query in val}:
            log.warning("videos in both --train and --val, which flatters the scores: %d", len(shared))
    train = _long_enough(train, recipe.min_duration)
    # Rated clips have no times, so any rate will do.
    fps = 1.0 if sources.fps is None and not protocol.windows else sources.fps
    store = FeatureStore(sources.features, train + val, recipe.features, fps)
    if recipe.features.layers and not store.grid:
        log.info(
            "the features have one vector a frame, not the recipe's %d layers of tokens",
            recipe.features.layers,
        )
    text: Text
    if sources.text is None or kind_of(sources.text) == "words":
        text = Vocabulary.build(train, val, sources.text, recipe.text)
    else:
        text = load_tokens(sources.text, train + val, store, device)
    datasets = [Dataset(queries, store, text, recipe.text) for queries in (train, val)]
    datasets[0].report_labels(training=True)
    datasets[1].report_labels(training=False)
    return Data(datasets[0], datasets[1], text)


def _long_enough(queries: list[Query], seconds: float) -> list[Query]:
    kept = [query for query in queries if (query.duration or seconds) >= seconds]
    if not kept:
        raise InputError(f"{queries[0].where}: every video is shorter than min_duration, {seconds:g} s")
    if len(kept) < len(queries):
        log.warning(
            "training queries skipped, their video being under %g s: %d", seconds, len(queries) - len(kept)
        )
    return kept


def seed_epoch(seed: int, epoch: int) -> np.random.Generator:
    """Seed PyTorch and give the data's generator. Each epoch starts afresh, so resuming is exact."""
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def epoch_batches(
    recipe: Recipe, data: Data, rng: np.random.Generator, device: torch.device
) -> Iterator[Batch]:
    for _ in range(recipe.passes):
        yield from data.train.training_batches(recipe.batch_size, rng, device, sort=recipe.sort_batches)


@dataclasses.dataclass(frozen=True)
class _Sample:
    """The same first batches of a pass, however often it is gone through."""

    dataset: Dataset
    size: int
    rng: np.random.Generator
    device: torch.device

    def __iter__(self) -> Iterator[Batch]:
        batches = self.dataset.training_batches(self.size, copy.deepcopy(self.rng), self.device)
        return itertools.islice(batches, math.ceil(CALIBRATION_QUERIES / self.size))


def build_trainer(recipe: Recipe, data: Data, device: torch.device) -> Trainer:
    rng, store = seed_epoch(recipe.seed, 0), data.train.store
    model = recipe.model.build(sum(store.widths), data.text.width, store.grid).to(device)
    with torch.no_grad():
        model.calibrate(_Sample(data.train, recipe.batch_size, rng, device))
    return Trainer(model, recipe, recipe.passes * math.ceil(len(data.train) / recipe.batch_size), device)
