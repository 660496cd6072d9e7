"""R@n at IoU thresholds, and mIoU."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from vtgfast.data.errors import InputError, suggest

Windows = Sequence[Sequence[float]]


@dataclasses.dataclass(frozen=True)
class Rules:
    """One evaluator's rules, down to those that move the last digit."""

    ranks: tuple[int, ...]
    thresholds: tuple[float, ...]
    strictly_above: bool = False
    union_padding: float = 0.0

    @property
    def metrics(self) -> list[str]:
        return [f"R{rank}@{threshold}" for rank in self.ranks for threshold in self.thresholds] + ["mIoU"]

    def iou(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of windows [..., 2], which broadcast. An empty or reversed window overlaps nothing."""
        overlap = (np.minimum(a[..., 1], b[..., 1]) - np.maximum(a[..., 0], b[..., 0])).clip(min=0)
        # Where two windows overlap, their hull is their union.
        hull = np.maximum(a[..., 1], b[..., 1]) - np.minimum(a[..., 0], b[..., 0])
        return np.divide(overlap, hull + self.union_padding, out=np.zeros_like(overlap), where=overlap > 0)

    def hits(self, iou: np.ndarray, threshold: float) -> np.ndarray:
        return iou > threshold if self.strictly_above else iou >= threshold


RULES = {
    "standard": Rules((1, 5), (0.3, 0.5, 0.7)),
    "shuffling": Rules((1,), (0.1, 0.3, 0.5, 0.7, 0.9), strictly_above=True, union_padding=1e-4),
}


def percent(fractions: ArrayLike) -> float:
    """Their mean in percent, to two decimals."""
    return round(100 * float(np.mean(np.asarray(fractions))), 2)


def score_windows(
    predicted: Sequence[Windows], truth: Sequence[Windows], protocol: str = "standard"
) -> dict[str, float]:
    """Scores in percent, to two decimals, from each query's predicted (best first) and true windows."""
    if protocol not in RULES:
        raise InputError(f"{protocol!r} is not a protocol of windows alone; {suggest(protocol, RULES)}")
    rules = RULES[protocol]
    if len(predicted) != len(truth) or not len(truth):
        raise InputError(f"predicted has {len(predicted)} queries and truth {len(truth)}; both need the same")
    guesses, labels = _stack(predicted, max(rules.ranks)), _stack(truth, max(1, *map(len, truth)))
    iou = rules.iou(guesses[:, :, None], labels[:, None]).max(2)  # [queries, rank]
    values = [rules.hits(iou[:, :rank], t).any(1) for rank in rules.ranks for t in rules.thresholds]
    return dict(zip(rules.metrics, map(percent, [*values, iou[:, 0]]), strict=True))


def _stack(queries: Sequence[Windows], count: int) -> np.ndarray:
    """The first `count` windows of each query, padded with empty ones."""
    stacked = np.zeros((len(queries), count, 2))
    for row, windows in zip(stacked, queries, strict=True):
        if len(windows):
            row[: len(windows)] = [window[:2] for window in windows[:count]]
    return stacked
