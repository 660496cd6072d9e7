"""The function behind `vtgfast predict`."""

from collections.abc import Sequence

import torch

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, require_writable
from vtgfast.data.predictions import Prediction, check_format, write_predictions
from vtgfast.training.inference import in_clips
from vtgfast.training.loaded import LoadedRun
from vtgfast.training.run import Run


def predict(
    run: PathLike,
    *,
    queries: PathLike,
    features: PathLike | Sequence[PathLike],
    text: PathLike | None = None,
    fps: float | None = None,
    durations: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    format: str = "jsonl",
    checkpoint: str = "best",
    trust_features: bool = False,
    device: str | torch.device | None = None,
) -> list[Prediction]:
    """Each query's ten best windows and its saliency, in the file's order; also written to `out` in `format`.

    `text` is of the kind that the run was trained on: a GloVe file for words new to it, the queries'
    features, or an encoder in place of the recorded one. `checkpoint` is "best" or "last". With
    `trust_features`, values that look unlike those of training get a warning and not an error.
    """
    if out is not None:
        require_writable(out, queries, features, text, durations, Run(run).own_files())
    loaded = LoadedRun(run, checkpoint=checkpoint, device=device, trust_features=trust_features)
    rows = loaded.read_queries(queries, durations=durations)
    check_format(format, rows)
    if format != "jsonl" and not loaded.protocol.windows:
        raise InputError(f"--format {format} needs windows, and a {loaded.recipe.protocol} run gives none")
    answers = loaded.answer(rows, features, text, fps=fps)
    predictions = [in_clips(found) if format == "qvhighlights" else found.prediction for found in answers]
    if out is not None:
        write_predictions(out, predictions, format)
    return predictions
