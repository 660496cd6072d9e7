from math import exp

import pytest
import torch

import vtgfast
from tests.support.contract import SelectionContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.ops.temporal_nms import OP


class TestContract(SelectionContract, Integration, OnGpu):
    op = OP


# IoUs: 0.8 for windows 0 and 1, 0.2 for 0 and 3, and 0.25 for 1 and 3.
WINDOWS = [[[0.0, 10], [0, 8], [20, 30], [0, 2]]]
SCORES = [[0.9, 0.8, 0.1, 0.5]]


@pytest.mark.parametrize(
    ("options", "order", "scores"),
    [
        ({}, [0, 3, 2, 1], [0.9, 0.5, 0.1, 0]),
        ({"iou": 0.8}, [0, 3, 2, 1], [0.9, 0.5, 0.1, 0]),
        ({"iou": 0.81}, [0, 1, 3, 2], [0.9, 0.8, 0.5, 0.1]),
        ({"method": "linear"}, [0, 3, 1, 2], [0.9, 0.5 * 0.8, 0.8 * 0.2 * 0.75, 0.1]),
        ({"method": "gaussian"}, [0, 3, 1, 2], [0.9, 0.5 * exp(-0.08), 0.8 * exp(-1.28 - 0.125), 0.1]),
        ({"method": "gaussian", "sigma": 1e-99}, [0, 2, 1, 3], [0.9, 0.1, 0, 0]),
    ],
    ids=["default", "on_the_threshold", "below_it", "linear", "gaussian", "narrow_gaussian"],
)
def test_worked_example(target, options, order, scores):
    result = vtgfast.temporal_nms(*on(target, WINDOWS, SCORES), **options)
    assert result.order.tolist() == [order]
    assert result.scores[0].tolist() == pytest.approx(scores, rel=1e-5)


@pytest.mark.parametrize(("M", "values", "sigma"), [(70, "positive", 0.5), (19, "signed", 0.1)])
def test_gaussian(target, M, values, sigma):
    """Not among the random cases: between scores that nearly tie, the last bit of exp would decide."""
    check(OP, target, B=2, M=M, values=values, method="gaussian", sigma=sigma)


def test_a_masked_window_suppresses_nothing_and_comes_last(target):
    windows, scores, mask = on(target, WINDOWS, SCORES, [[0, 1, 1, 1]])
    result = vtgfast.temporal_nms(windows, scores - 0.25, mask=mask)
    assert result.order.tolist() == [[1, 3, 2, -1]]
    assert result.scores[0].tolist() == pytest.approx([0.55, 0.25, -0.15, 0], rel=1e-5)


def test_empty_windows_do_not_overlap(target):
    result = vtgfast.temporal_nms(*on(target, [[[3.0, 3], [3, 3]]], [[0.5, 0.5]]))
    assert (result.order.tolist(), result.scores.tolist()) == ([[0, 1]], [[0.5, 0.5]])


def test_half_scores_do_not_round_the_times(target):
    windows, scores = on(target, [[[7000.0, 7001], [7001, 7002]]], [[0.5, 0.25]])
    assert vtgfast.temporal_nms(windows, scores.bfloat16(), iou=0.0001).scores.tolist() == [[0.5, 0.25]]


@pytest.mark.parametrize("method", ["hard", "linear", "gaussian"])
def test_nan_on_real_windows_still_ranks_each_once(target, method):
    windows, scores = on(target, WINDOWS, SCORES)
    windows[0, 1, 0] = scores[0, 2] = torch.nan
    assert sorted(vtgfast.temporal_nms(windows, scores, method=method).order[0].tolist()) == [0, 1, 2, 3]
