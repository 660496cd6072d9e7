import pytest
import torch

import vtgfast
from tests.support.contract import GradientContract, on
from tests.support.integration import Integration
from tests.support.ops.normed_linear import OP
from tests.support.running import arguments
from vtgfast.ops.normed_linear import draw_keep
from vtgfast.reference.normed_linear import unpack_bits


class TestContract(GradientContract, Integration):
    op = OP


def test_worked_example(target):
    # The token [1, 3] becomes [-1, 1], then [-1, 3]; its first channel is dropped and the other doubled.
    x, extra, gain, shift, weight = on(target, [[[[1.0]]]], [[[3.0]]], [1.0, 2.0], [0.0, 1.0], [[5.0, 7.0]])
    keep = torch.tensor([[[[0b10]]]], dtype=torch.uint8)
    found = vtgfast.normed_linear(x, gain, shift, weight, extra=extra, dropout=0.5, keep=keep)
    assert found.item() == pytest.approx(42, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_finite_half_reads_as_its_float32(target, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = values[values.abs() < 1e15].nan_to_num()
    x = x[: len(x) // 19 * 19].view(1, -1, 1, 19)
    weights = torch.ones(19), torch.zeros(19), torch.eye(19)
    found = vtgfast.normed_linear(x, *weights)
    assert found.dtype == torch.float32
    assert torch.equal(found, vtgfast.normed_linear(x.float(), *weights))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_half_that_is_not_finite_spoils_its_token(target, value):
    x = torch.tensor([[[[1, value, 2], [1, 2, 3]]]], dtype=torch.float16)
    found = vtgfast.normed_linear(x, torch.ones(3), torch.zeros(3), torch.ones(1, 3))
    assert found.isnan().flatten().tolist() == [True, False]


@pytest.mark.parametrize("dropout", [1e-9, 0.1, 0.35, 0.5, 0.75, 0.99999])
def test_bits_are_drawn_at_the_rate(dropout):
    torch.manual_seed(0)
    keep, rate = draw_keep((20001, 3), dropout, torch.device("cpu"))
    assert rate == pytest.approx(dropout, abs=2**-12)
    dropped = 1 - unpack_bits(keep, 24).double().mean(0)
    assert (dropped - rate).abs().max() < 5 * (rate * (1 - rate) / len(keep)) ** 0.5


def test_drawn_dropout_follows_the_seed_and_keeps_the_mean(target):
    def run(seed):
        torch.manual_seed(seed)
        x, ones = torch.zeros(1, 100, 10, 64), torch.ones(64)
        return vtgfast.normed_linear(x, ones, ones, ones[None] / 64, dropout=0.35)

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert run(0).mean().item() == pytest.approx(1, abs=0.015)


def test_drawn_dropout_compiles_to_one_graph(target):
    case = OP.case()
    tensors = {name: x for name, x in arguments(case, "cpu").items() if name != "keep"}
    function, results = OP.bind(OP.public, case), []
    for version in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(version(tensors)["output"])
    torch.testing.assert_close(*results)
