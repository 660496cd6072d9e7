"""Where the moments of each word sit, and which words give their place away."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vtgfast.audit.bootstrap import FEWEST_VIDEOS, number_videos
from vtgfast.data.labels.query import Query
from vtgfast.data.text.words import tokenize
from vtgfast.metrics.baselines import FOLDS, GRID, STEPS, gains, grid_ious, relative_windows
from vtgfast.reports.findings import Maps, WordMap

BIASED_WORDS = 7
RISK = 0.05  # that any word stands out by chance


def map_words(queries: Sequence[Query], named: Sequence[str] = ()) -> Maps:
    """The maps of all queries, of the most biased words, and of the `named` ones."""
    rows_of = defaultdict(list)
    for row, query in enumerate(queries):
        for word in dict.fromkeys(tokenize(query.text)):
            rows_of[word].append(row)
    places = _Places(queries, sum(len(rows) >= FEWEST_VIDEOS for rows in rows_of.values()))
    # A word of nearly every query has the map of them all.
    biases = {word: places.bias(rows) for word, rows in rows_of.items() if len(rows) < 0.9 * len(queries)}
    biased = [word for _, word in sorted((-bias, word) for word, bias in biases.items() if bias)]
    return Maps(
        places.map(None, list(range(len(queries)))),
        [places.map(word, rows_of[word]) for word in biased[:BIASED_WORDS]],
        [places.map(word, rows_of[word]) for word in named],
    )


class _Places:
    def __init__(self, queries: Sequence[Query], words: int) -> None:
        self._surprise = math.log(max(1, words) / RISK)  # the risk is shared among the words that are tried
        self._queries, self._video = queries, number_videos([query.vid for query in queries])
        self._ious = grid_ious(queries)
        self._overall = self._hit_rate(list(range(len(queries))))

    def bias(self, rows: list[int]) -> float:
        """0 for a hit rate no higher than that of all queries, and above 1 if it is higher beyond chance.

        Up to 1 it is the share of the evidence which that takes. Above, it is 1 plus Chernoff's lower bound
        on the rate. Both count videos, so that a rare word's luck ranks low.
        """
        rate = self._hit_rate(rows)
        if rate is None or self._overall is None or rate <= self._overall:
            return 0.0
        lower = np.linspace(max(self._overall, 1e-6), rate, 1000)
        divergence = sum(p * np.log(p / q) for p, q in ((rate, lower), (1 - rate, 1 - lower)) if p)
        evidence = len(set(self._video[rows])) * np.asarray(divergence) / self._surprise
        return float(evidence[0] if evidence[0] <= 1 else 1 + lower[np.argmax(evidence <= 1)])

    def map(self, word: str | None, rows: list[int]) -> WordMap:
        density = np.zeros((STEPS, STEPS))
        for row in rows:
            cells = (relative_windows(self._queries[row]) * STEPS).clip(0, STEPS - 1).astype(int)
            np.add.at(density, tuple(cells.T), 1)
        rate = self._hit_rate(rows)
        start, end = GRID[gains(self._ious[rows]).sum(0).argmax()].tolist()
        return WordMap(
            word,
            len(rows),
            len(set(self._video[rows])),
            (density / max(1, density.sum())).tolist(),
            None if rate is None else (start, end),
            None if rate is None else round(100 * rate, 2),
            self.bias(rows) > 1,
        )

    def _hit_rate(self, rows: list[int]) -> float | None:
        """The share of moments that the best window for the other videos hits; None for too few videos."""
        videos, ranks = np.unique(self._video[rows], return_inverse=True)
        if len(videos) < FEWEST_VIDEOS:
            return None
        ious, folds = self._ious[rows], ranks % FOLDS
        sums = np.stack([gains(ious[folds == fold]).sum(0) for fold in range(FOLDS)])
        choices = (sums.sum(0) - sums).argmax(1)
        return float((ious[np.arange(len(rows)), choices[folds]] >= 0.5).mean())
