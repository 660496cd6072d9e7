import math

import pytest
import torch

import vtgfast
from tests.support.contract import SelectionContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.memory import assert_never_builds
from tests.support.ops.span_argmax import VALUES
from tests.support.ops.span_topk import OP
from tests.support.running import arguments
from tests.support.targets import only, slow_when_interpreted


class TestContract(SelectionContract, Integration, OnGpu):
    op = OP


@pytest.mark.parametrize(
    ("nms_iou", "expected"),
    [
        (None, [(0, 3, 8), (0, 1, 7), (1, 3, 6), (2, 3, 5), (0, 2, 4), (1, 2, 2)]),
        (0.51, [(0, 3, 8), (0, 1, 7), (2, 3, 5), (1, 2, 2)]),
        (0.5, [(0, 3, 8)]),  # two frames of four are an IoU of exactly a half
    ],
)
def test_worked_example(target, nms_iou, expected):
    start, end = on(target, [[4.0, 2, 1, 9]], [[9.0, 3, 0, 4]])
    result = vtgfast.span_topk(start, end, 7, nms_iou=nms_iou)
    missing = [(-1, -1, -math.inf)] * (7 - len(expected))
    assert list(zip(*(x[0].tolist() for x in result), strict=True)) == expected + missing


def test_the_first_is_the_argmax(target):
    tensors = arguments(OP.case(values="rounded"), target.device)
    for best, top in zip(vtgfast.span_argmax(**tensors), vtgfast.span_topk(**tensors, k=2), strict=True):
        assert torch.equal(best, top[:, 0])


def test_k_of_zero(target):
    check(OP, target, k=0)


@pytest.mark.parametrize("nms_iou", [None, 0.0, 0.3, 0.6, 0.7, 1.0])
@slow_when_interpreted
def test_every_span_in_order(target, nms_iou):
    frames = 6 if target.interpreted else 11
    options = {"mask": "full", "max_length": None, "strict": False}
    check(OP, target, B=1, T=frames, k=frames * (frames + 1) // 2 + 1, nms_iou=nms_iou, **options)


@pytest.mark.parametrize("values", VALUES)
@slow_when_interpreted
def test_each_kind_of_scores(target, values):
    check(OP, target, values=values, max_length=None)


@only(lambda target: target.fused)
@slow_when_interpreted
def test_more_than_2048_frames(target):
    check(OP, target, B=1, T=2100, k=3, mask="full", values="normal", max_length=100)


@only(lambda target: target.first_of_its_kind)
def test_no_tensor_of_every_pair(target):
    assert_never_builds(OP, target, "BTT", B=1, T=300, k=2, mask="full", values="normal", max_length=None)
