"""Windows from a curve of one score a frame.

The best window is the one whose frames stand out most surely above a level: their summed excess over a power
of their number, as in a scan statistic. Its frames are then taken out, and the rest are searched again.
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
    rivals: float = 150.0  # the level is the mean of the best frames that last this many seconds
    highest: float = 0.25  # but at most this share of the way from the mean of all to the best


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
    max_length: float = DEFAULT_MAX_LENGTH,
) -> list[tuple[float, float, float]]:
    """Draw windows on a curve as `find` does. They do not depend on the curve's scale or offset.

    Args:
        scores: One finite number for each frame, higher where it fits better.
        fps: Frames a second. Frame i lasts from i / fps to (i + 1) / fps.
        top: The most windows to give.
        max_length: The longest window, in seconds.

    Returns:
        (start, end, score) of windows that do not overlap, in seconds, best first. The score is that of the
        best frame that no earlier window holds, so a window scores no less than one that it beats.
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
    free = np.ones(len(curve), bool)
    while len(left := curve[free]):
        # Just under the level, so that frames which are all alike make one window.
        gains = curve - math.floor(_level(left, math.ceil(rule.rivals * fps), rule.highest) - 0.5)
        start, stop = _best_span(gains, free, weights)
        yield Span(float(scores[free].max()), start, stop, start + int(scores[start:stop].argmax()))
        free[start:stop] = False


def _level(scores: np.ndarray, rivals: int, highest: float) -> float:
    """In a short video, the mean. In a long one that would let minutes of a faint likeness beat a match."""
    rivals, mean = min(rivals, len(scores)), scores.mean()
    return min(np.partition(scores, -rivals)[-rivals:].mean(), mean + highest * (scores.max() - mean))


def _best_span(gains: np.ndarray, free: np.ndarray, weights: np.ndarray) -> tuple[int, int]:
    """The free span with the largest sum times `weights[length - 1]`: the best of some lengths, refined."""
    longest = len(weights)
    sums = np.concatenate([[0], np.cumsum(np.where(free, gains, -longest * gains[free].max()))])
    best, start, stop, length = -math.inf, 0, 0, 1
    while length <= longest:
        totals = sums[length:] - sums[:-length]
        if (merit := totals[first := int(totals.argmax())] * weights[length - 1]) > best:
            best, start, stop = merit, first, first + length
        length = math.ceil(length * _GROWTH)
    while True:
        totals = sums[start + 1 : start + 1 + longest] - sums[start]
        stop = start + 1 + int((totals * weights[: len(totals)]).argmax())
        totals = sums[stop] - sums[max(0, stop - longest) : stop][::-1]
        merits = totals * weights[: len(totals)]
        start = stop - 1 - int(merits.argmax())
        if merits.max() <= best:
            return start, stop
        best = merits.max()
