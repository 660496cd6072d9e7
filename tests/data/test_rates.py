import numpy as np
import pytest

from vtgfast.data import Query
from vtgfast.data.features.rates import Timing


@pytest.mark.parametrize(
    ("rate", "lost"), [(1, 0), (1, 1), (1, 2), (0.5, 2), (3, 2), (15 / 16, 0), (15 / 8, 0), (1 / 3, 0)]
)
@pytest.mark.parametrize("rounding", [np.floor, np.ceil])
def test_frames_lost_to_a_sliding_window_are_not_a_lower_rate(rate, lost, rounding):
    seconds = np.random.default_rng(0).uniform(20, 40, 200)
    queries = [Query(i, str(i), "x", duration) for i, duration in enumerate(seconds)]
    lengths = {query.vid: int(rounding(query.duration * rate)) - lost for query in queries}
    assert Timing(queries, lengths).inferred_rate() == pytest.approx(rate, rel=0.02)
