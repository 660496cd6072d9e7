import pytest
import torch

import vtgfast
from tests.support.contract import GradientContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.ops.conv_pyramid import OP, levels_of
from tests.support.running import arguments
from tests.support.targets import only, slow_when_interpreted


class TestContract(GradientContract, Integration, OnGpu):
    op = OP


def test_worked_example(target):
    x, lengths = on(target, [[[1.0, -2], [3, 4], [-5, 6], [7, 8], [9, 9]]], [3])
    # Channel 0 reads the first frame's channel 0, and channel 1 the second's: (1, 3) normalises to (-1, 1).
    stage = on(target, [[[1.0, 0], [0, 0]], [[0, 1], [0, 0]]], [0.0, 0], [2.0, 2], [0.5, 0.5])
    features, mask, sizes = vtgfast.conv_pyramid(x, [[], [stage]], lengths=lengths)
    assert sizes == (5, 2)
    assert mask.tolist() == [[True, True, True, False, False, True, False]]
    (expected,) = on(target, [[[1, 0], [3, 4], [0, 6], [0, 0], [0, 0], [0, 2.5], [0, 0]]])
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("frames", [1, 2, 7])
@slow_when_interpreted
def test_levels_with_a_stride_longer_than_the_video(target, frames):
    check(OP, target, T=frames, depths=(0, 1, 3))


def test_nothing_but_empty_levels(target):
    check(OP, target, T=3, depths=(2,))


@only(lambda target: not target.on_gpu)
@slow_when_interpreted
def test_wide_features(target):
    check(OP, target, B=1, T=5, D=515, depths=(1,), lengths=False)


@slow_when_interpreted
def test_lengths_of_any_kind(target):
    case = OP.case()
    tensors = arguments(case, target.device)
    x, lengths, levels = tensors["x"], tensors["lengths"], levels_of(tensors, case.recipe["depths"])
    expected = vtgfast.conv_pyramid(x, levels, lengths=lengths)
    for other in (lengths.tolist(), lengths.cpu(), lengths.int(), lengths.to(torch.uint8)):
        torch.testing.assert_close(vtgfast.conv_pyramid(x, levels, lengths=other), expected)


@only(lambda target: target.on_gpu)
def test_lengths_on_the_device_are_clamped(target):
    case = OP.case(padding=1.0)
    tensors = arguments(case, target.device)
    x, levels = tensors["x"], levels_of(tensors, case.recipe["depths"])
    wild, tame = on(target, [2**40, -(2**40), 28], [27, 0, 27])
    found, expected = (vtgfast.conv_pyramid(x, levels, lengths=lengths) for lengths in (wild, tame))
    torch.testing.assert_close(found, expected)
