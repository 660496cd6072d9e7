"""Runs that take a second or two."""

import dataclasses
import json

from vtgfast.data.synthetic import SyntheticOptions, write_synthetic

MODEL = {"model.hidden_size": 8, "model.blocks": 1, "batch_size": 16}
MQ = {"model.width": 16, "model.heads": 2, "model.codebook.codes": 8, "batch_size": 16, "warmup_steps": 0}


def small(recipe):
    """Settings that shrink a built-in recipe's model."""
    return MQ if recipe.startswith("mq") else MODEL


def small_data(folder, **shape):
    """Keyword arguments of `train` for a new synthetic set."""
    options = SyntheticOptions(videos=20, frames=20, feature_size=16, words=3, word_size=16, noise=0.5)
    sources = write_synthetic(folder, dataclasses.replace(options, **shape))
    return {name: getattr(sources, name) for name in ("train", "val", "features", "text")}


def as_arguments(given, settings):
    """Keyword arguments and settings of `train`, for its command line."""
    flags = [[f"--{name}", *map(str, v if isinstance(v, tuple) else [v])] for name, v in given.items()]
    flags += [["--set", f"{key}={json.dumps(value)}"] for key, value in settings.items()]
    return [word for flag in flags for word in flag]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
