import math

import pytest

import vtgfast
from tests.support.contract import GradientContract, check, every_dtype, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.memory import assert_never_builds
from tests.support.ops.soft_assign import OP
from tests.support.targets import only, slow_when_interpreted


class TestContract(GradientContract, Integration, OnGpu):
    op = OP


def test_worked_example(target):
    # Squared distances of 1 and 4, so at this temperature the weights are as 3 to 1.
    z, codebook = on(target, [[[1.0]]], [[2.0], [-1.0]])
    found = vtgfast.soft_assign(z, codebook, temperature=3 / math.log(3))
    assert found.item() == pytest.approx((3 * 2 - 1) / 4, rel=1e-5)


@every_dtype
def test_large_features_at_the_default_temperature(target, dtype):
    check(OP, target, dtype=dtype, scale=1e3, softness=None)


@every_dtype
@slow_when_interpreted
def test_one_code_sends_no_gradient_to_the_frames(target, dtype):
    check(OP, target, dtype=dtype, K=1)


@pytest.mark.parametrize("softness", [1e-7, 1e4])
def test_extreme_temperatures(target, softness):
    check(OP, target, softness=softness, needs=())


@slow_when_interpreted
def test_identical_codes_and_more_than_1024(target):
    check(OP, target, K=1031, distinct=40)


def test_no_real_frame(target):
    check(OP, target, mask="empty")


@only(lambda target: target.first_of_its_kind)
@slow_when_interpreted
def test_no_tensor_of_every_frame_and_code(target):
    frames, codes = (2**18, 1024) if target.on_gpu else (384, 384)
    assert_never_builds(OP, target, "BTK", B=1, T=frames, K=codes, mask="full")
