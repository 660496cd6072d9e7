import math

import pytest
import torch

import vtgfast
from tests.support.contract import SelectionContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.memory import assert_never_builds
from tests.support.ops.span_argmax import OP, VALUES
from tests.support.targets import only, slow_when_interpreted


class TestContract(SelectionContract, Integration, OnGpu):
    op = OP


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1, 4, 7)),
        ({"strict": False}, (1, 1, 14)),
        ({"max_length": 2}, (0, 1, 6)),
        ({"max_length": 0}, (-1, -1, -math.inf)),
        ({"max_length": 0, "strict": False}, (1, 1, 14)),
        ({"mask": [[1, 0, 1, 1, 1]]}, (2, 4, 3)),
        ({"mask": [[0, 0, 1, 0, 0]]}, (-1, -1, -math.inf)),
    ],
    ids=str,
)
def test_worked_example(target, options, expected):
    start, end = on(target, [[-3.0, 5, 1, 1, 8]], [[0.0, 9, 0, 1, 2]])
    if "mask" in options:
        options = options | {"mask": on(target, options["mask"])[0]}
    assert tuple(x.item() for x in vtgfast.span_argmax(start, end, **options)) == expected


def test_sums_that_tie_only_after_rounding(target):
    start, end = on(target, [[2.0**24, 0, 0], [0.25, 0.5, 0]], [[0, 0.25, 0.5], [0, 0, 2.0**24]])
    result = vtgfast.span_argmax(start, end)
    assert (result.start.tolist(), result.end.tolist()) == ([0, 0], [1, 2])


def test_half_precision_is_summed_in_float32(target):
    start, end = on(target, [[6e4, 6e4, 0], [2048, 0, 0]], [[0, 0, 6e4], [0, 0.25, 0.5]], dtype=torch.float16)
    result = vtgfast.span_argmax(start, end)
    assert (result.end.tolist(), result.score.tolist()) == ([2, 2], [12e4, 2048.5])


def test_nan_counts_on_any_real_frame(target):
    nan = math.nan  # in places that no span can use, and in padding
    start, end = on(target, [[1, 2, nan], [1, 2, 3], [1, 2, nan]], [[1, 2, 3], [nan, 2, 3], [1, 2, nan]])
    (mask,) = on(target, [[1, 1, 1], [1, 1, 1], [1, 1, 0]])
    assert vtgfast.span_argmax(start, end, mask=mask).score.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("values", VALUES)
@slow_when_interpreted
def test_each_kind_of_scores(target, values):
    for max_length in (None, 20):
        check(OP, target, B=4, T=70, values=values, max_length=max_length)


@pytest.mark.parametrize(("values", "max_length"), [("rounded", None), ("falling", 1030), ("ties", 3)])
@slow_when_interpreted
def test_more_than_2048_frames(target, values, max_length):
    check(OP, target, B=1, T=2100, mask="full", values=values, max_length=max_length)


@only(lambda target: target.fused and target.first_of_its_kind)
def test_no_tensor_of_every_pair(target):
    assert_never_builds(OP, target, "BTT", B=1, T=600, mask="full", max_length=None)
