"""From a model to windows in seconds. Validation and `predict` share this path."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from vtgfast.data.dataset import Dataset
from vtgfast.data.errors import InputError
from vtgfast.data.features import FeatureStore
from vtgfast.data.files import PathLike
from vtgfast.data.predictions import Prediction, write_predictions
from vtgfast.data.queries import read_queries
from vtgfast.models import Model
from vtgfast.ops.temporal_nms import temporal_nms
from vtgfast.training import devices
from vtgfast.training.preparation import as_paths
from vtgfast.training.recipe import Recipe
from vtgfast.training.run import Run

WINDOWS = 10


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
    """Each query's ten best windows, in the file's order; also written to `out` as Moment-DETR jsonl.

    Words new to the run are looked up in the GloVe file `text`. `checkpoint` is "best" or "last".
    """
    if checkpoint not in ("best", "last"):
        raise InputError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}")
    if out is not None and Path(out).resolve() == Path(queries).resolve():
        raise InputError(f"{out}: --out would overwrite the queries")
    device, folder = devices.pick_device(device), Run(run)
    trained_on, recipe, vocabulary = folder.manifest()["features"], folder.recipe(), folder.vocabulary()
    rows = read_queries(queries, labelled=False)
    store = FeatureStore(as_paths(features), rows, recipe.features, trained_on["fps"], trained_on["widths"])
    if text is not None:
        vocabulary = vocabulary.extended(rows, text)
    weights = folder.load(checkpoint)[0]
    with devices.working_on(device):
        model = recipe.model.build(sum(store.widths), vocabulary.width)
        try:
            model.load_state_dict(weights)
        except RuntimeError:
            raise InputError(f"{run}: {checkpoint}.safetensors is not of the model in recipe.toml") from None
        predictions = infer(model.to(device), Dataset(rows, store, vocabulary, recipe.text), recipe, device)
    if out is not None:
        write_predictions(out, predictions)
    return predictions


@torch.no_grad()
def infer(model: Model, dataset: Dataset, recipe: Recipe, device: torch.device) -> list[Prediction]:
    model.eval()
    crops, results = [], []
    batches = dataset.inference_batches(recipe.batch_size, device)
    with devices.autocast(devices.inference_precision(recipe.precision, device), device):
        for group, batch in tqdm(batches, "predicting", unit=" batches", leave=False, disable=None, delay=1):
            crops += group
            results.append(model.decode(batch, WINDOWS, recipe.nms_iou))
    windows, scores, evidence = (
        torch.cat(part).cpu().double().numpy() for part in zip(*results, strict=True)
    )
    windows += np.array([crop.start for crop in crops])[:, None, None]

    rows_of: list[list[int]] = [[] for _ in dataset.queries]
    for row, crop in enumerate(crops):
        rows_of[crop.query].append(row)
    predictions = []
    for index, (query, rows) in enumerate(zip(dataset.queries, rows_of, strict=True)):
        if np.isnan(scores[rows]).any() or not np.isfinite(evidence[rows]).all():
            raise InputError(
                f"{query.where}: the model's scores are not finite; if the features are huge, train with "
                "features.normalize=l2 or precision=fp32"
            )
        found, weights = _merge(windows[rows], scores[rows], evidence[rows], recipe.nms_iou)
        seconds = (found / dataset.rates[index]).round(4).clip(0, dataset.durations[index])
        kept = tuple((start, end) for start, end in seconds.tolist())
        rounded = tuple(float(f"{weight:.6g}") for weight in weights)
        predictions.append(Prediction(query.qid, query.vid, query.text, kept, rounded))
    return predictions


def _merge(
    windows: np.ndarray, scores: np.ndarray, evidence: np.ndarray, nms_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """The best windows of all the crops of one video."""
    real = scores >= 0
    windows, scores = windows[real], (scores * np.exp(evidence - evidence.max())[:, None])[real]
    if len(evidence) == 1:
        return windows, scores
    # Suppression costs the square of its input, and a window can only repeat in the few crops that hold it.
    best = np.argsort(-scores, kind="stable")[: 10 * WINDOWS]
    windows, scores = windows[best], scores[best].clip(min=np.finfo(float).tiny)
    ranking = temporal_nms(torch.from_numpy(windows)[None], torch.from_numpy(scores)[None], iou=nms_iou)
    kept = ranking.order[ranking.scores > 0][:WINDOWS].numpy()
    return windows[kept], scores[kept]
