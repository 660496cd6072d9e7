"""Intervals from resampling whole videos, since the queries of one video rise and fall together."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from vtgfast.reports.findings import Estimate

RESAMPLES = 2000
FEWEST_VIDEOS = 5  # for any interval
FEW_VIDEOS = 30


def number_videos(vids: Sequence[str]) -> np.ndarray:
    """Each query's video as a number from 0, whatever the queries' order."""
    numbers = {vid: number for number, vid in enumerate(sorted(set(vids)))}
    return np.array([numbers[vid] for vid in vids])


class Bootstrap:
    """Every estimate uses the same resamples. `weights` are the queries' shares of a mean, if unequal."""

    def __init__(self, vids: Sequence[str], seed: int = 0, weights: np.ndarray | None = None) -> None:
        self._video = number_videos(vids)
        self.videos = count = int(self._video.max()) + 1
        self._weights = np.ones(len(vids)) if weights is None else weights
        rng = np.random.default_rng(seed)
        self._draws = np.empty((RESAMPLES, count), dtype=np.uint8)  # how often each video is drawn
        for row in self._draws:
            row[:] = np.bincount(rng.integers(count, size=count), minlength=count)

    def estimate(self, fractions: np.ndarray) -> Estimate:
        """Of the mean over queries, in percent. A NaN leaves its query out."""
        weights = self._weights * ~np.isnan(fractions)
        parts = np.stack([np.bincount(self._video, x) for x in (weights * np.nan_to_num(fractions), weights)])
        value, videos = _percent(parts[0].sum() / parts[1].sum()), np.count_nonzero(parts[1])
        if videos < FEWEST_VIDEOS:
            return Estimate(value, None, None)
        sums, totals = np.concatenate([parts @ draws.T for draws in np.array_split(self._draws, 20)], 1)
        tail = _tail(int(videos))
        low, high = np.quantile(sums[totals > 0] / totals[totals > 0], [tail, 1 - tail])
        return Estimate(value, _percent(low), _percent(high))


def _tail(videos: int) -> float:
    """2.5%, or less for few videos, whose resamples vary too little: the expanded percentile interval."""
    z, freedom = NormalDist().inv_cdf(0.975), videos - 1
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return NormalDist().cdf(-student * math.sqrt(videos / freedom))


def _percent(fraction: float) -> float:
    return round(100 * float(fraction), 2) + 0.0  # adding 0 turns -0.0 into 0.0
