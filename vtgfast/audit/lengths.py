"""Histograms of moment lengths."""

from collections.abc import Sequence

import numpy as np

from vtgfast.data.labels.predictions import Prediction
from vtgfast.data.labels.query import Query
from vtgfast.reports.findings import Lengths

USUAL_STEP = 5.0
FEWEST_BINS, MOST_BINS = 4, 30
_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)


def count_lengths(predictions: Sequence[Prediction], queries: Sequence[Query]) -> Lengths | None:
    """None if there are no windows."""
    true = np.array([abs(end - start) for query in queries for start, end in query.windows])
    predicted = np.array([abs(row.windows[0][1] - row.windows[0][0]) for row in predictions if row.windows])
    if not len(true) or not len(predicted):
        return None
    # A few wild windows go in the last bin, and don't squeeze the others.
    longest = max(float(np.quantile(lengths, 0.99, method="lower")) for lengths in (true, predicted))
    step = USUAL_STEP
    if not FEWEST_BINS <= longest // step + 1 <= MOST_BINS:
        step = next((float(step) for step in _STEPS if longest // step < MOST_BINS), longest / MOST_BINS)
    bins = int(longest // step) + 1

    def count(lengths: np.ndarray) -> list[int]:
        # 8.2 - 3.2 falls short of 5 in binary.
        return np.bincount((lengths / step + 1e-9).clip(max=bins - 1).astype(int), minlength=bins).tolist()

    medians = (round(float(np.median(lengths)), 2) for lengths in (true, predicted))
    return Lengths(step, count(true), count(predicted), *medians)
