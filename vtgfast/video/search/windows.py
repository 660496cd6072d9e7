"""Windows from a curve of one score a frame.

The best window is the one whose frames stand out most surely above a level: their summed excess over a power
of their number, as in a scan statistic. It must hold a frame that is nearly the best. Its frames are then
taken out, and the rest are searched again.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from vtgfast.utils.errors import InputError

DEFAULT_TOP = 5
DEFAULT_MAX_LENGTH = 300.0

_GROWTH = 1.15  # from one length that is tried everywhere to the next
_STEPS = 2**20  # of the curve's range. Whole numbers sum exactly, so ties fall alike at any scale.


class Rule(NamedTuple):
    """The constants, which `benchmarks.video.accuracy --tune` chose."""

    exponent: float = 0.35  # of the number of frames
    usual_length: float = 10.0  # seconds
    prior: float = 0.05  # the weight of the squared log of a length over the usual one
    rivals: float = DEFAULT_MAX_LENGTH  # the level is the mean of the best frames that last this many seconds
    highest: float = 0.25  # but at most this share of the way from the mean of all to the best
    slack: float = 0.4  # a window's peak may lie this share of the way from the best frame to the level


RULE = Rule()


class Span(NamedTuple):
    score: float
    start: int  # frames
    stop: int
    peak: int


def find_windows(
    scores: npt.ArrayLike | torch.Tensor,
    *,
    fps: float = 1.0,
    top: int = DEFAULT_TOP,
    max_length: float | None = DEFAULT_MAX_LENGTH,
) -> list[tuple[float, float, float]]:
    """Draw windows on a curve as `find` does. They do not depend on the curve's scale or offset.

    Args:
        scores: One finite number for each frame, higher where it fits better.
        fps: Frames a second. Frame i lasts from i / fps to (i + 1) / fps.
        top: The most windows to give.
        max_length: The longest window, in seconds.

    Returns:
        (start, end, score) of windows that do not overlap, in seconds, best first. The score is that of the
        window's best frame, or that of the window before if it is lower.
    """
    if isinstance(scores, torch.Tensor):
        scores = scores.detach().cpu().double()
    try:
        curve = np.asarray(scores, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"scores must be one number for each frame ({error})") from None
    if curve.ndim != 1:
        raise InputError(f"scores must be one number for each frame, not of shape {list(curve.shape)}")
    if not (finite := np.isfinite(curve)).all():
        raise InputError(f"scores[{finite.argmin()}] is {curve[finite.argmin()]}; all must be finite")
    if not 0 < fps < math.inf:
        raise InputError(f"fps must be above 0, not {fps}")
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}")
    max_length = DEFAULT_MAX_LENGTH if max_length is None else max_length
    if not max_length * fps >= 1 - 1e-9:
        raise InputError(f"max_length must hold a frame, which lasts {1 / fps:g} s, not {max_length}")
    spans = itertools.islice(spans_of(curve, fps, max_length), top)
    return [(span.start / fps, span.stop / fps, span.score) for span in spans]


def spans_of(scores: np.ndarray, fps: float, max_length: float, rule: Rule = RULE) -> Iterator[Span]:
    """Spans that do not overlap, best first, each in O(T log T) when it is asked for."""
    if not len(scores):
        return
    longest = max(1, int(min(max_length * fps + 1e-9, len(scores))))
    counts = np.arange(1, longest + 1)
    weights = counts**-rule.exponent * np.exp(-rule.prior * np.log(counts / fps / rule.usual_length) ** 2)
    curve = scores.astype(np.float64)
    curve = np.round((curve - curve.min()) / (np.ptp(curve) or 1) * _STEPS)
    free, score = np.ones(len(curve), bool), math.inf
    while len(left := curve[free]):
        # Just under the level, so that frames which are all alike make one window.
        gains = curve - math.floor(_level(left, math.ceil(rule.rivals * fps), rule.highest) - 0.5)
        peaks = free & (gains >= (1 - rule.slack) * (best := gains[free].max()))
        start, stop = _best_span(np.where(free, gains, -longest * best), peaks, weights)
        peak = start + int(scores[start:stop].argmax())
        yield Span(score := min(score, float(scores[peak])), start, stop, peak)
        free[start:stop] = False


def _level(scores: np.ndarray, rivals: int, highest: float) -> float:
    """In a short video, the mean. In a long one that would let minutes of a faint likeness beat a match."""
    rivals, mean = min(rivals, len(scores)), scores.mean()
    return min(np.partition(scores, -rivals)[-rivals:].mean(), mean + highest * (scores.max() - mean))


def _best_span(gains: np.ndarray, peaks: np.ndarray, weights: np.ndarray) -> tuple[int, int]:
    """Of the spans with one of the `peaks`, that with the largest sum times `weights[length - 1]`.

    It is the best of some lengths, with each end then moved in turn for as long as that gains.
    """
    longest = len(weights)
    sums, counts = (np.concatenate([[0], np.cumsum(values)]) for values in (gains, peaks))

    def totals(starts: int | slice, stops: int | slice) -> np.ndarray:
        return (sums[stops] - sums[starts]) * (counts[stops] > counts[starts])

    best, start, stop, length = -math.inf, 0, 0, 1
    while length <= longest:
        found = totals(slice(-length), slice(length, None))
        if (merit := found[first := int(found.argmax())] * weights[length - 1]) > best:
            best, start, stop = merit, first, first + length
        length = math.ceil(length * _GROWTH)
    while True:
        found = totals(start, slice(start + 1, start + 1 + longest))
        stop = start + 1 + int((found * weights[: len(found)]).argmax())
        found = totals(slice(max(0, stop - longest), stop), stop)[::-1]
        merits = found * weights[: len(found)]
        start = stop - 1 - int(merits.argmax())
        if merits.max() <= best:
            return start, stop
        best = merits.max()
