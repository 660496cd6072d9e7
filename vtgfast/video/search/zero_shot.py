"""Moments with no training, from each frame's cosine with the sentence.

A video's windows and their scores depend on no other video, which is why scores compare across them.
"""

import heapq
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from vtgfast.utils.errors import InputError
from vtgfast.video.search.index import VideoIndex
from vtgfast.video.search.moments import Hit
from vtgfast.video.search.windows import Span, spans_of


class ZeroShotSearch:
    def __init__(self, index: VideoIndex, sentence: Tensor, max_length: float) -> None:
        self._index, self._edges, self._fps = index, index.edges, index.store.encoding.fps
        self._scores, self._max_length = index.scores(sentence), max_length

    def curve(self, video: int) -> tuple[np.ndarray, float]:
        return self._scores[self._edges[video] : self._edges[video + 1]], self._fps

    def hits(self, per_video: bool = False) -> Iterator[Hit]:
        # No moment scores above its video's best frame, so a video is opened only when that is next.
        bests = np.maximum.reduceat(self._scores, self._edges[:-1])
        if not (finite := np.isfinite(bests)).all():
            name, folder = self._index.video(int(finite.argmin()))[0], self._index.store.folder
            raise InputError(f"{folder}: damaged (the features of {name} hold NaN or infinity)")
        begun: list[tuple[float, int, Span, Iterator[Span]]] = []

        def advance(video: int, spans: Iterator[Span]) -> None:
            if span := next(spans, None):
                heapq.heappush(begun, (-span.score, video, span, spans))

        while True:
            while bests[video := int(bests.argmax())] > (-begun[0][0] if begun else -np.inf):
                bests[video] = -np.inf
                advance(video, spans_of(*self.curve(video), self._max_length))
            if not begun:
                return
            _, video, span, spans = heapq.heappop(begun)
            yield Hit(span.score, video, *(at / self._fps for at in (span.start, span.stop, span.peak + 0.5)))
            if not per_video:
                advance(video, spans)
