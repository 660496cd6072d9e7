"""What the two ways of searching have in common."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np


class Hit(NamedTuple):
    score: float
    video: int  # its place on the shelf
    start: float  # seconds; the end may lie past the video's
    end: float


class Search(Protocol):
    """One query on one shelf."""

    def hits(self) -> Iterator[Hit]:
        """Best first, each worked out when it is asked for."""

    def curve(self, video: int) -> tuple[np.ndarray, float]:
        """A score for each of a video's frames, and their rate."""
