"""Moments with no training, from each frame's cosine with the sentence.

A moment grows around a peak of the curve, and has the peak's score. Its window is the one that gathers the
most score above a level somewhat under the peak, so it bridges a short dip and ends where the scene does.
Nothing depends on the other videos, which is why scores compare across them.
"""

import heapq
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vtgfast.ops.span_topk import span_topk
from vtgfast.utils.errors import InputError
from vtgfast.video.search.index import VideoIndex
from vtgfast.video.search.moments import Hit

# The level lies this share of the way from the peak down to the video's median, and at least this far.
# Both were chosen on benchmarks/video/tuning.csv.
_SHARE = 0.4
_LEAST_DROP = 0.03
_MEDIAN_OF = 4096  # frames


class ZeroShotSearch:
    def __init__(self, index: VideoIndex, sentence: Tensor, max_length: float) -> None:
        self._index, self._edges, self._fps = index, index.edges, index.store.encoding.fps
        self._scores = index.scores(sentence)
        self._longest = max(1, int(min(max_length * self._fps + 1e-9, len(self._scores))))

    def curve(self, video: int) -> tuple[np.ndarray, float]:
        return self._scores[self._edges[video] : self._edges[video + 1]], self._fps

    def hits(self) -> Iterator[Hit]:
        # A video's first moment has its best frame's score, so a video is opened only when that is next.
        bests = np.maximum.reduceat(self._scores, self._edges[:-1])
        if not (finite := np.isfinite(bests)).all():
            name, folder = self._index.video(int(finite.argmin()))[0], self._index.store.folder
            raise InputError(f"{folder}: damaged (the features of {name} hold NaN or infinity)")
        begun: list[tuple[float, int, Iterator[tuple[float, int, int]], int, int]] = []

        def advance(video: int, spans: Iterator[tuple[float, int, int]]) -> None:
            if span := next(spans, None):
                heapq.heappush(begun, (-span[0], video, spans, span[1], span[2]))

        while True:
            video = int(bests.argmax())
            if bests[video] > (-begun[0][0] if begun else -np.inf):
                bests[video] = -np.inf
                advance(video, spans_of(self.curve(video)[0], self._longest))
            if not begun:
                return
            score, video, spans, start, stop = heapq.heappop(begun)
            yield Hit(-score, video, start / self._fps, stop / self._fps)
            advance(video, spans)


def spans_of(scores: np.ndarray, longest: int) -> Iterator[tuple[float, int, int]]:
    """(score, start, stop) of spans that do not overlap, best first, none over `longest` frames."""
    median = float(np.median(scores[:: 1 + len(scores) // _MEDIAN_OF]))
    peaks = scores.copy()
    peaks[1:][scores[1:] < scores[:-1]] = -np.inf
    peaks[:-1][scores[:-1] < scores[1:]] = -np.inf
    taken = np.zeros(len(scores), bool)
    while peaks[peak := int(peaks.argmax())] > -np.inf:
        low, high = max(0, peak - longest + 1), min(len(scores), peak + longest)
        walls = low + np.flatnonzero(taken[low:high])
        low, high = walls[walls < peak].max(initial=low - 1) + 1, walls[walls > peak].min(initial=high)
        score = float(scores[peak])
        level = score - max(_LEAST_DROP, _SHARE * (score - median))
        start, stop = (int(low) + i for i in _best_around(scores[low:high] - level, peak - low, longest))
        yield score, start, stop
        taken[start:stop], peaks[start:stop] = True, -np.inf


def _best_around(gains: np.ndarray, peak: int, longest: int) -> tuple[int, int]:
    """The span with the largest sum, of those that hold `peak`. A span's sum is a difference of two sums."""
    sums = np.cumsum(gains, dtype=np.float64)
    start, end = (torch.from_numpy(part.astype(np.float32))[None] for part in (gains - sums, sums))
    start[:, peak + 1 :], end[:, :peak] = -torch.inf, -torch.inf
    best = span_topk(start, end, 1, max_length=longest - 1, strict=False)
    return int(best.start), int(best.end) + 1
