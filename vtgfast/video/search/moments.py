"""What `find` returns, and what the two ways of searching give it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from vtgfast.reports.moments import clock
from vtgfast.utils.phrases import printable


@dataclasses.dataclass(frozen=True)
class Moment:
    """A stretch of the file `video`, from `start` to `end` seconds. A higher `score` fits better."""

    video: str
    start: float
    end: float
    score: float

    def __str__(self) -> str:
        return f"{clock(self.start)} - {clock(self.end)}  {self.score:.3f}  {printable(self.video)}"


class Hit(NamedTuple):
    score: float
    video: int  # its place in the index
    start: float  # seconds; the end may lie past the video's
    end: float


class Search(Protocol):
    """One query in one index."""

    def hits(self) -> Iterator[Hit]:
        """Best first, each worked out when it is asked for."""

    def curve(self, video: int) -> tuple[np.ndarray, float]:
        """A score for each of a video's frames, and their rate."""
