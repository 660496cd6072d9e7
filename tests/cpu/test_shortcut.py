"""Eager calls go round the dispatcher, but whatever watches it still sees the registered ops."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import vtgfast
from vtgfast.ops import ranges, span_argmax
from vtgfast.ops import soft_assign as module


@pytest.fixture(autouse=True)
def cpu_back_end():
    with vtgfast.use_backend("cpu"):
        yield


def both_passes():
    z = torch.ones(1, 2, 3, requires_grad=True)
    return torch.autograd.grad(vtgfast.soft_assign(z, torch.eye(3)).sum(), z)


def test_an_eager_call_takes_the_shortcut():
    with mock.patch.multiple(module._FUSED, _forward_op=None, _backward_op=None):
        both_passes()
        with torch.inference_mode():
            vtgfast.soft_assign(torch.ones(1, 2, 3), torch.eye(3))


def takes_the_checked_way(*scores, **options):
    with mock.patch.object(span_argmax, "check_spans", wraps=span_argmax.check_spans) as checked:
        assert vtgfast.span_argmax(*scores, **options).score.item() == 5
    return checked.called


def test_only_an_ordinary_span_search_goes_straight_to_its_kernel():
    scores = torch.tensor([[1.0, 2, 3]])
    assert not takes_the_checked_way(scores, scores)
    assert not takes_the_checked_way(scores, scores, mask=scores > 0, max_length=1)
    assert takes_the_checked_way(scores, scores, mask=scores)
    assert takes_the_checked_way(scores.half(), scores.half())
    assert takes_the_checked_way(scores, scores.repeat_interleave(2, 1)[:, ::2])
    assert takes_the_checked_way(scores, scores.as_subclass(type("Marked", (torch.Tensor,), {})))
    watchers = vtgfast.use_backend("reference"), ranges.use_ranges(), torch.autograd.profiler.profile()
    for watcher in (*watchers, torch.device("cpu")):
        with watcher:
            assert takes_the_checked_way(scores, scores)


@pytest.mark.parametrize(
    ("base", "hook", "expected"),
    [
        (TorchDispatchMode, "__torch_dispatch__", ["soft_assign_forward", "soft_assign_backward"]),
        (TorchFunctionMode, "__torch_function__", ["soft_assign"]),
    ],
)
def test_modes_see_the_ops(base, hook, expected):
    seen = set()

    def record(self, function, types, args=(), kwargs=None):
        seen.add(str(function))
        return function(*args, **kwargs or {})

    with type("Recorder", (base,), {hook: record})():
        both_passes()
    assert seen >= {f"vtgfast.{name}.default" for name in expected}


def test_the_profiler_sees_the_ops():
    with torch.autograd.profiler.profile() as profile:
        both_passes()
    names = {event.name for event in profile.function_events}
    assert names >= {f"vtgfast::soft_assign{suffix}" for suffix in ("", "_forward", "_backward")}


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_real_tensors_holds_the_op(pre_dispatch):
    traced = make_fx(lambda z, codes: vtgfast.soft_assign(z, codes), pre_dispatch=pre_dispatch)
    assert "vtgfast.soft_assign" in traced(torch.ones(1, 2, 3), torch.eye(3)).code


def test_fake_tensors_outside_their_mode():
    with FakeTensorMode():
        z, codebook = torch.empty(1, 2, 3), torch.empty(4, 3)
    assert vtgfast.soft_assign(z, codebook).shape == z.shape


def test_functionalize_and_negated_views():
    start, end = torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(0))
    expected = vtgfast.span_argmax(start, end).score
    assert torch.equal(torch.func.functionalize(vtgfast.span_argmax)(start, end)[2], expected)
    assert torch.equal(vtgfast.span_argmax(torch._neg_view(-start), end).score, expected)


def test_forward_mode_gets_its_tangent():
    # With codes at -1 and 1 the result is tanh(2 z), whose slope at 0 is 2.
    z, codebook = torch.zeros(1, 1, 1), torch.tensor([[-1.0], [1.0]])
    _, tangent = torch.func.jvp(lambda z: vtgfast.soft_assign(z, codebook), (z,), (z + 1,))
    assert tangent.item() == pytest.approx(2)
