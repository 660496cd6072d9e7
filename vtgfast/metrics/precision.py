"""The three kinds of average precision that the benchmarks use. Each is a fraction."""

from collections.abc import Sequence

import numpy as np

from vtgfast.data.queries import Window

THRESHOLDS = np.arange(50, 100, 5) / 100


def window_ap(
    windows: Sequence[Window], scores: Sequence[float] | None, truth: Sequence[Window]
) -> np.ndarray:
    """Of the first ten windows, ranked by score, at each of `THRESHOLDS`."""
    guesses, labels = np.array(windows[:10]).reshape(-1, 1, 2), np.array(truth)
    if scores is not None:
        guesses = guesses[np.argsort(-np.array(scores[:10]), kind="stable")]
    overlap = (np.minimum(guesses[..., 1], labels[:, 1]) - np.maximum(guesses[..., 0], labels[:, 0])).clip(
        min=0
    )
    union = (guesses[..., 1] - guesses[..., 0]) + (labels[:, 1] - labels[:, 0]) - overlap
    ious = np.divide(overlap, union, out=np.zeros(overlap.shape), where=overlap > 0)

    rows = np.arange(len(THRESHOLDS))
    taken, hits = np.zeros((len(rows), len(labels)), bool), np.zeros((len(rows), len(guesses)), bool)
    for rank, iou in enumerate(ious[:, ::-1]):  # reversed, since the later true window wins a tie
        free = np.where(taken, -1, iou)
        hits[:, rank] = free.max(1) >= THRESHOLDS
        taken[rows, free.argmax(1)] |= hits[:, rank]
    precision = hits.cumsum(1) / np.arange(1, len(guesses) + 1)
    return (hits * _best_from_here(precision)).sum(1) / len(labels)


def interpolated_ap(scores: np.ndarray, positive: np.ndarray) -> float:
    """QVHighlights' for clips: the mean interpolated precision at the distinct scores where recall rises."""
    if not positive.any():
        return 0.0
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    hits = positive[order].cumsum()[last_of_ties]
    return float(_best_from_here(hits / (last_of_ties + 1))[np.diff(hits, prepend=0) > 0].mean())


def trapezoid_ap(ranked: np.ndarray) -> np.ndarray:
    """TVSum's and YouTube Highlights'. The last axis says which clips are positive, best clip first."""
    precision = ranked.cumsum(-1) / np.arange(1, ranked.shape[-1] + 1)
    before = np.concatenate([np.ones_like(precision[..., :1]), precision[..., :-1]], -1)
    return (ranked * (precision + before) / 2).sum(-1) / ranked.sum(-1).clip(min=1)


def _best_from_here(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]
