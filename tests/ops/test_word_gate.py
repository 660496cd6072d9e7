import math

import pytest
import torch

import vtgfast
from tests.support.contract import GradientContract, check, every_dtype, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.memory import assert_never_builds
from tests.support.ops.word_gate import OP
from tests.support.running import arguments
from tests.support.targets import only, slow_when_interpreted


class TestContract(GradientContract, Integration, OnGpu):
    op = OP


def test_worked_example(target):
    # tanh saturates to 1 and -1, so the scores differ by log 3 and c = (3 * 20 - 20) / 4 = 10.
    frames, words, zero, one = on(target, [[[2.0]]], [[[20.0], [-20.0]]], [[0.0]], [[1.0]])
    b, p, w_g = on(target, [0.0], [math.log(3) / 2], [[math.log(4) / 10]])
    assert vtgfast.word_gate(frames, words, zero, one, b, p, w_g).item() == pytest.approx(2 * 4 / 5, rel=1e-5)


def test_with_no_real_word_the_gate_is_its_bias(target):
    case = OP.case(word_mask="empty", frame_mask="full")
    tensors = arguments(case, target.device)
    torch.testing.assert_close(vtgfast.word_gate(**tensors), tensors["frames"] * tensors["b_g"].sigmoid())
    OP.check(OP.public, case, target.device)


def test_no_real_frame(target):
    check(OP, target, frame_mask="empty")


@every_dtype
@slow_when_interpreted
def test_one_word_sends_no_gradient_to_the_attention(target, dtype):
    check(OP, target, dtype=dtype, N=1, word_mask="full")


@every_dtype
def test_large_terms_that_cancel_inside_tanh(target, dtype):
    for scale in (30.0, 1e3):
        check(OP, target, dtype=dtype, scale=scale, cancelling=True)


@only(lambda target: not target.on_gpu)
@pytest.mark.parametrize(("D", "Dq"), [(515, 9), (9, 1030)])
@slow_when_interpreted
def test_wide_features(target, D, Dq):
    check(OP, target, B=2, T=5, N=3, D=D, Dq=Dq, frame_mask=None, word_mask=None)


@only(lambda target: target.first_of_its_kind)
@slow_when_interpreted
def test_no_tensor_of_every_frame_word_and_channel(target):
    frames = 2**17 if target.on_gpu else 2048 if target.backend == "cpu" else 128
    assert_never_builds(OP, target, "BTND", B=1, T=frames, N=64, frame_mask="full", word_mask="full")


def test_the_module_applies_its_weights(target):
    torch.manual_seed(0)
    module, tensors = vtgfast.nn.WordGate(40, 24).to(target.device), arguments(OP.case(), target.device)
    frames, words = tensors["frames"].nan_to_num(), tensors["words"].nan_to_num()
    scores = module.score(torch.tanh(module.frame(frames)[:, :, None] + module.word(words)[:, None]))
    expected = frames * module.gate(scores[..., 0].softmax(-1) @ words).sigmoid()
    torch.testing.assert_close(module(frames, words), expected)


@pytest.mark.parametrize(("D", "A"), [(40, 9), (9, 40), (9, 0)])
def test_the_attention_may_have_another_width(target, D, A):
    check(OP, target, D=D, A=A)
    check(OP, target, D=D, A=A, needs=(), gate_bias=False)
