"""The three kinds of average precision that the benchmarks use. Each is a fraction."""

import numpy as np

THRESHOLDS = np.arange(50, 100, 5) / 100


def window_ap(guesses: np.ndarray, labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[queries, THRESHOLDS], of ranked windows [queries, n, 2] against true ones [queries, m, 2].

    Only the true windows that are `counted` [queries, m] exist. A query with none gets NaN.
    """
    # Reversed, since the later true window wins a tie.
    a, b, counted = guesses[:, :, None], labels[:, None, ::-1], counted[:, ::-1]
    overlap = (np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0])).clip(min=0)
    # Not the hull that `Rules.iou` divides by, whose last bit may differ and decide a tie at a threshold.
    union = (a[..., 1] - a[..., 0]) + (b[..., 1] - b[..., 0]) - overlap
    ious = np.divide(overlap, union, out=np.zeros(overlap.shape), where=overlap > 0)

    free = counted[:, None].repeat(len(THRESHOLDS), 1)
    hits = np.zeros((*free.shape[:2], guesses.shape[1]), bool)
    for rank in range(guesses.shape[1]):
        choices = np.where(free, ious[:, rank, None], -1)
        hits[..., rank] = choices.max(2) >= THRESHOLDS
        free &= ~(hits[..., rank, None] & (np.arange(free.shape[2]) == choices.argmax(2)[..., None]))
    precision = hits.cumsum(2) / np.arange(1, guesses.shape[1] + 1)
    true_windows = np.where(counted.any(1), counted.sum(1), np.nan)
    return (hits * _best_from_here(precision)).sum(2) / true_windows[:, None]


def interpolated_ap(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """QVHighlights' for clips: the mean interpolated precision at the distinct scores where recall rises.

    The last axis is the clips, and the others of `scores` broadcast to those of `positive`.
    """
    order = np.argsort(-scores, axis=-1, kind="stable")
    last_of_ties = np.diff(np.take_along_axis(scores, order, -1), append=np.nan) != 0
    hits = np.take_along_axis(positive, order, -1).cumsum(-1, dtype=np.int32) * last_of_ties
    rises = np.diff(np.maximum.accumulate(hits, -1), prepend=0) > 0
    precision = _best_from_here(hits / np.arange(1, hits.shape[-1] + 1))
    return (precision * rises).sum(-1) / rises.sum(-1).clip(min=1)


def trapezoid_ap(ranked: np.ndarray) -> np.ndarray:
    """TVSum's and YouTube Highlights'. The last axis says which clips are positive, best clip first."""
    precision = ranked.cumsum(-1) / np.arange(1, ranked.shape[-1] + 1)
    before = np.concatenate([np.ones_like(precision[..., :1]), precision[..., :-1]], -1)
    return (ranked * (precision + before) / 2).sum(-1) / ranked.sum(-1).clip(min=1)


def _best_from_here(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]
