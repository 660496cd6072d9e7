"""The headline scores of QVHighlights (arXiv 2107.09609), under its evaluator's names."""

from collections.abc import Sequence

import numpy as np

from vtgfast.data.errors import InputError
from vtgfast.data.predictions import Prediction, windows_of
from vtgfast.data.queries import Query
from vtgfast.data.ratings import CLIP_SECONDS
from vtgfast.metrics.precision import interpolated_ap, window_ap
from vtgfast.metrics.recall import percent, score_windows

_LENGTHS = {"long": (30, np.inf), "middle": (10, 30), "short": (0, 10)}
_GRADES = {"Fair": 2, "Good": 3, "VeryGood": 4}

METRICS = (
    *(f"MR-full-{name}" for name in ("R1@0.5", "R1@0.7", "mAP", "mAP@0.5", "mAP@0.75")),
    *(f"MR-{group}-mAP" for group in _LENGTHS),
    *(f"HL-min-{grade}-{name}" for grade in _GRADES for name in ("mAP", "Hit1")),
)


def score(predictions: Sequence[Prediction], queries: Sequence[Query]) -> dict[str, float]:
    """Windows are scored if any are predicted, and saliency if it is both predicted and rated."""
    scores: dict[str, float] = {}
    timed = any(row.windows is not None for row in predictions)
    if timed:
        scores |= _score_moments(predictions, queries)
    if not timed or (
        any(row.saliency is not None for row in predictions) and any(q.ratings for q in queries)
    ):
        scores |= _score_highlights(predictions, queries)
    return scores


def _score_moments(predictions: Sequence[Prediction], queries: Sequence[Query]) -> dict[str, float]:
    windows = windows_of(predictions)
    recall = score_windows(windows, [query.windows for query in queries])
    rows = list(zip(windows, (row.scores for row in predictions), (q.windows for q in queries), strict=True))
    by_threshold = np.mean([window_ap(*row) for row in rows], 0)
    values = recall["R1@0.5"], recall["R1@0.7"], percent(by_threshold), *map(percent, by_threshold[[0, 5]])
    scores = dict(zip(METRICS, values, strict=False))
    for group, (low, high) in _LENGTHS.items():
        kept = ((*guess, [w for w in truth if low < w[1] - w[0] <= high]) for *guess, truth in rows)
        if found := [window_ap(*row) for row in kept if row[2]]:  # type: ignore[arg-type]
            scores[f"MR-{group}-mAP"] = percent(np.mean(found, 0))
    return scores


def _score_highlights(predictions: Sequence[Prediction], queries: Sequence[Query]) -> dict[str, float]:
    found: dict[str, list[float]] = {name: [] for name in METRICS if name.startswith("HL")}
    for row, query in zip(predictions, queries, strict=True):
        if row.saliency is None:
            raise InputError(f"{row.where}: 'pred_saliency_scores' is missing, though other lines have it")
        if query.ratings is None or query.duration is None:
            raise InputError(f"{query.where}: scoring saliency needs 'saliency_scores' and 'duration'")
        ratings = query.ratings.table(int(query.duration / CLIP_SECONDS))
        top = int(np.argmax(row.saliency)) if row.saliency else len(ratings)
        saliency = np.zeros(len(ratings))
        saliency[: len(row.saliency)] = row.saliency[: len(ratings)]
        for grade, least in _GRADES.items():
            positive = ratings >= least
            found[f"HL-min-{grade}-mAP"] += [interpolated_ap(saliency, column) for column in positive.T]
            found[f"HL-min-{grade}-Hit1"].append(float(positive[top : top + 1].any()))
    return {name: percent(values) for name, values in found.items()}
