"""From a recipe and paths to checked data and a model that is ready for its first step."""

import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Sequence

import numpy as np
import torch

from vtgfast.data.dataset import Dataset, hold_out
from vtgfast.data.errors import InputError
from vtgfast.data.features import FeatureStore
from vtgfast.data.files import PathLike
from vtgfast.data.queries import read_queries
from vtgfast.data.sources import Sources
from vtgfast.data.words import Vocabulary
from vtgfast.training.recipe import Recipe
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)

HELD_OUT = 0.1
CALIBRATION_QUERIES = 4096


@dataclasses.dataclass(frozen=True)
class Data:
    train: Dataset
    val: Dataset
    vocabulary: Vocabulary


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
    val, text = (None if path is None else os.path.abspath(path) for path in (val, text))
    return Sources(os.path.abspath(train), folders, val, text, fps)


def load_data(sources: Sources, recipe: Recipe) -> Data:
    """Read and check everything, so that no file can stop the run later."""
    train = read_queries(sources.train)
    if sources.val is None:
        train, val = hold_out(train, HELD_OUT, recipe.seed)
    else:
        val = read_queries(sources.val)
        if shared := {query.vid for query in train} & {query.vid for query in val}:
            log.warning("videos in both --train and --val, which flatters the scores: %d", len(shared))
    store = FeatureStore(sources.features, train + val, recipe.features, sources.fps)
    vocabulary = Vocabulary.build(train, val, sources.text, recipe.text)
    datasets = [Dataset(queries, store, vocabulary, recipe.text) for queries in (train, val)]
    datasets[0].report_labels(training=True)
    datasets[1].report_labels(training=False)
    return Data(datasets[0], datasets[1], vocabulary)


def seed_epoch(seed: int, epoch: int) -> np.random.Generator:
    """Seed PyTorch and give the data's generator. Each epoch starts afresh, so resuming is exact."""
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def build_trainer(recipe: Recipe, data: Data, device: torch.device) -> Trainer:
    rng = seed_epoch(recipe.seed, 0)
    model = recipe.model.build(sum(data.train.store.widths), data.vocabulary.width).to(device)
    batches = data.train.training_batches(recipe.batch_size, rng, device)
    with torch.no_grad():
        model.calibrate(itertools.islice(batches, math.ceil(CALIBRATION_QUERIES / recipe.batch_size)))
    return Trainer(model, recipe, math.ceil(len(data.train) / recipe.batch_size), device)
