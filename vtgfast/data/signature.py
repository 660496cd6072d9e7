"""A few statistics by which one kind of features can be told from another of the same width."""

import dataclasses
import math

import numpy as np

FEWEST = 3  # videos or queries; fewer may be odd by chance
SCALE_FACTOR = 4.0
PATTERN_WIDTH = 128  # narrower means correlate by chance
PATTERN_SHARE = 0.25
UNRELATED = 0.1


@dataclasses.dataclass
class Signature:
    """Sums over videos, or queries, of each one's mean and mean magnitude in every channel."""

    sums: np.ndarray  # [2, channels]
    count: int = 0
    squares: float = 0.0  # of both rows
    pattern_squares: float = 0.0  # of the means, about their own average
    smallest: float = math.inf  # mean magnitude
    largest: float = 0.0

    @classmethod
    def empty(cls, width: int) -> "Signature":
        return cls(np.zeros((2, width)))

    @staticmethod
    def row_sums(rows: np.ndarray) -> np.ndarray:
        """Of layered rows, the deepest layer counts, and of its tokens the first."""
        flat = rows[(slice(None), -1, 0)[: rows.ndim - 1]].astype(np.float64)
        return np.stack([flat.sum(0), abs(flat).sum(0)])

    def add(self, means: np.ndarray) -> None:
        """One video's `row_sums`, divided by its length."""
        self.sums, self.count = self.sums + means, self.count + 1
        self.squares += float((means**2).sum())
        self.pattern_squares += float(means[0].var())
        magnitude = float(means[1].mean())
        self.smallest, self.largest = min(self.smallest, magnitude), max(self.largest, magnitude)

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.count

    @property
    def magnitude(self) -> float:
        return float(self.means[1].mean())

    def distance(self, other: "Signature") -> float:
        return float(np.linalg.norm(self.means - other.means))

    def chance_distance(self, other: "Signature") -> float:
        """The usual `distance` of as many of this one's videos as `other` has."""
        variance = max(0.0, self.squares / self.count - float((self.means**2).sum()))
        return math.sqrt(variance * (1 / self.count + 1 / other.count))

    def correlation(self, other: "Signature") -> float:
        """Of the channels' means. One network's features share a pattern, whatever the videos show."""
        ours, theirs = (one.means[0] - one.means[0].mean() for one in (self, other))
        return float(ours @ theirs / max(np.linalg.norm(ours) * np.linalg.norm(theirs), np.finfo(float).tiny))

    @property
    def has_pattern(self) -> bool:
        """Whether the videos have more of their pattern in common than chance gives."""
        shared, whole = float(self.means[0].var()), self.pattern_squares / self.count
        return self.sums.shape[1] >= PATTERN_WIDTH and shared > (PATTERN_SHARE + 1 / self.count) * whole

    def difference(self, other: "Signature") -> str | None:
        """Why `other` is not of this kind, if it clearly is not."""
        if not self.smallest / SCALE_FACTOR <= other.magnitude <= self.largest * SCALE_FACTOR:
            return f"their values average {other.magnitude:.3g} in size, not {self.magnitude:.3g}"
        if self.has_pattern and (correlation := self.correlation(other)) < UNRELATED:
            return f"their channels' means are unrelated to those in training (correlation {correlation:.2f})"
        return None
