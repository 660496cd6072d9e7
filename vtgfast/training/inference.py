"""From a model to windows in seconds. Validation and `predict` share this path."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from vtgfast.data.dataset import Crop, Dataset
from vtgfast.data.errors import InputError
from vtgfast.data.predictions import Prediction
from vtgfast.data.ratings import CLIP_SECONDS
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import Model
from vtgfast.ops.temporal_nms import temporal_nms
from vtgfast.training import devices
from vtgfast.training.recipe import Recipe

WINDOWS = 10


class Answer(NamedTuple):
    """All that a model says about one query."""

    prediction: Prediction
    evidence: float  # the log of the weight that the prediction's scores get beside another video's
    frame_scores: np.ndarray  # the saliency, or else how likely the moment is to hold each frame
    rate: float  # of those frames, a second
    duration: float  # of the video, in seconds


def infer(model: Model, dataset: Dataset, recipe: Recipe, device: torch.device) -> list[Prediction]:
    return [found.prediction for found in answer(model, dataset, recipe, device)]


@torch.no_grad()
def answer(
    model: Model, dataset: Dataset, recipe: Recipe, device: torch.device, count: int = WINDOWS
) -> list[Answer]:
    model.eval()
    crops, results, protocol = [], [], PROTOCOLS[recipe.protocol]
    batches = dataset.inference_batches(recipe.batch_size, device)
    with devices.autocast(devices.inference_precision(recipe.precision, device), device):
        for group, batch in tqdm(batches, "predicting", unit=" batches", leave=False, disable=None, delay=1):
            crops += group
            results.append(model.decode(batch, count, recipe.nms_iou))
    windows, scores, evidence = (
        torch.cat(part).cpu().double().numpy() for part in zip(*(r[:3] for r in results), strict=True)
    )
    windows += np.array([crop.start for crop in crops])[:, None, None]
    curves, insides = (
        [row for part in parts if part is not None for row in part.float().cpu().numpy()]
        for parts in ([result.saliency for result in results], [result.inside for result in results])
    )

    rows_of: list[list[int]] = [[] for _ in dataset.queries]
    for row, crop in enumerate(crops):
        rows_of[crop.query].append(row)
    answers = []
    for index, (query, rows) in enumerate(zip(dataset.queries, rows_of, strict=True)):
        rate, duration = dataset.rates[index], dataset.durations[index]
        parts = [crops[row] for row in rows]
        curve = _average(parts, [curves[row] for row in rows]) if curves else np.zeros(0)
        if not all(np.isfinite(part).all() for part in (windows[rows], scores[rows], evidence[rows], curve)):
            raise InputError(
                f"{query.where}: the model's scores are not finite; if the features are huge, train with "
                "features.normalize=l2 or precision=fp32"
            )
        kept = rounded = None
        if protocol.windows:
            found, weights = _merge(windows[rows], scores[rows], evidence[rows], recipe.nms_iou, count)
            last = None if recipe.features.pad else duration  # the padding then counts as video
            kept = tuple((start, end) for start, end in (found / rate).round(4).clip(0, last).tolist())
            rounded = _shortened(weights)
        frame_scores = curve
        if insides and not curves:
            shares = np.exp(evidence[rows] - evidence[rows].max())
            frame_scores = _average(
                parts, [insides[row] * share for row, share in zip(rows, shares, strict=True)]
            )
        saliency = _shortened(curve) if curves else None
        prediction = Prediction(query.qid, query.vid, query.text, kept, rounded, saliency=saliency)
        result = Answer(prediction, float(evidence[rows].max()), frame_scores, float(rate), float(duration))
        if protocol.ratings == "qvhighlights":
            result = result._replace(prediction=in_clips(result))
        answers.append(result)
    return answers


def in_clips(found: Answer) -> Prediction:
    """The prediction with any saliency given for QVHighlights' clips, which need not be the frames."""
    if found.prediction.saliency is None:
        return found.prediction
    middles = (np.arange(max(1, int(found.duration / CLIP_SECONDS))) + 0.5) * CLIP_SECONDS
    curve = np.interp(middles * found.rate - 0.5, np.arange(len(found.frame_scores)), found.frame_scores)
    return dataclasses.replace(found.prediction, saliency=_shortened(curve))


def _shortened(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values.tolist())


def _average(crops: Sequence[Crop], curves: Sequence[np.ndarray]) -> np.ndarray:
    """Each frame's mean score, over the crops that hold it."""
    sums, counts = np.zeros((2, max(crop.stop for crop in crops)))
    for (_, start, stop), curve in zip(crops, curves, strict=True):
        sums[start:stop] += curve[: stop - start]
        counts[start:stop] += 1
    return sums / counts


def _merge(
    windows: np.ndarray, scores: np.ndarray, evidence: np.ndarray, nms_iou: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best windows of all the crops of one video."""
    real = scores >= 0
    windows, scores = windows[real], (scores * np.exp(evidence - evidence.max())[:, None])[real]
    if len(evidence) == 1:
        return windows, scores
    # Suppression costs the square of its input, and a window can only repeat in the few crops that hold it.
    best = np.argsort(-scores, kind="stable")[: 10 * count]
    windows, scores = windows[best], scores[best].clip(min=np.finfo(float).tiny)
    ranking = temporal_nms(torch.from_numpy(windows)[None], torch.from_numpy(scores)[None], iou=nms_iou)
    kept = ranking.order[ranking.scores > 0][:count].numpy()
    return windows[kept], scores[kept]
