"""The function behind `vtgfast predict`."""

from collections.abc import Sequence

import torch

from vtgfast.data.labels.predictions import Prediction, check_format, write_predictions
from vtgfast.data.outputs import require_unread
from vtgfast.runs.folder import Run
from vtgfast.runs.inference import in_clips
from vtgfast.runs.loaded_run import LoadedRun
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike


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
    """Predict each query's ten best windows, and its saliency where the model has it.

    Args:
        run: A run folder.
        queries: An annotation file, which needs no labels.
        features: The videos' features; several streams in the order of training.
        text: A GloVe file for words new to the run, the queries' features, or the encoder's new place.
        fps: The features' rate, where it is not a store's or that of training.
        durations: Tables of the videos' lengths, for queries that give none.
        out: A file to write the predictions to.
        format: Of that file: "jsonl", or a benchmark server's, "qvhighlights" or "ego4d".
        checkpoint: "best" or "last".
        trust_features: Warn, and do not raise, where values look unlike those of training.
        device: By default the GPU, if there is one.

    Returns:
        A `Prediction` for each query, in the file's order.
    """
    if out is not None:
        require_unread(out, queries, features, text, durations, Run(run).needed_paths())
    trained = LoadedRun(run, checkpoint=checkpoint, device=device, trust_features=trust_features)
    rows = trained.read_queries(queries, durations=durations)
    check_format(format, rows)
    if format != "jsonl" and not trained.protocol.windows:
        raise InputError(f"--format {format} needs windows, and a {trained.recipe.protocol} run gives none")
    answers = trained.answer(rows, features, text, fps=fps)
    predictions = [in_clips(found) if format == "qvhighlights" else found.prediction for found in answers]
    if out is not None:
        write_predictions(out, predictions, format)
    return predictions
