"""The function behind `vtgfast predict`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike
from vtgfast.data.predictions import Prediction, write_predictions
from vtgfast.training.loaded import LoadedRun


def predict(
    run: PathLike,
    *,
    queries: PathLike,
    features: PathLike | Sequence[PathLike],
    text: PathLike | None = None,
    out: PathLike | None = None,
    checkpoint: str = "best",
    device: str | torch.device | None = None,
) -> list[Prediction]:
    """Each query's ten best windows and its saliency, in the file's order; also written to `out` as jsonl.

    `text` is of the kind that the run was trained on: a GloVe file for words new to it, the queries'
    features, or an encoder in place of the recorded one. `checkpoint` is "best" or "last".
    """
    if out is not None and Path(out).resolve() == Path(queries).resolve():
        raise InputError(f"{out}: --out would overwrite the queries")
    loaded = LoadedRun(run, checkpoint=checkpoint, device=device)
    predictions = [found.prediction for found in loaded.answer(loaded.read_queries(queries), features, text)]
    if out is not None:
        write_predictions(out, predictions)
    return predictions
