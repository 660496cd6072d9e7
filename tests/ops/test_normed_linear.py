import pytest
import torch

import vtgfast
from tests.support.contract import GradientContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.ops.normed_linear import OP
from tests.support.running import arguments, run
from tests.support.targets import only, slow_when_interpreted
from vtgfast.models.mq.adapter import Adapter
from vtgfast.models.mq.model import MQOptions
from vtgfast.ops.normed_linear import draw_keep
from vtgfast.reference.normed_linear import unpack_bits


class TestContract(GradientContract, Integration, OnGpu):
    op = OP


@pytest.mark.parametrize(
    "needs", [("weight",), ("norm_weight", "norm_bias"), ("weight", "norm_weight", "norm_bias", "bias")]
)
def test_stored_features_with_no_dropout(target, needs):
    """The CPU kernel then takes one product for all these gradients."""
    check(OP, target, needs=needs, dropout=0.0, **(OP.threaded if target.backend == "cpu" else {}))


def test_worked_example(target):
    # The token [1, 3] becomes [-1, 1], then [-1, 3]; its first channel is dropped and the other doubled.
    x, extra, gain, shift, weight = on(target, [[[[1.0]]]], [[[3.0]]], [1.0, 2.0], [0.0, 1.0], [[5.0, 7.0]])
    keep = torch.tensor([[[[0b10]]]], dtype=torch.uint8, device=target.device)
    found = vtgfast.normed_linear(x, gain, shift, weight, extra=extra, dropout=0.5, keep=keep)
    assert found.item() == pytest.approx(42, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@slow_when_interpreted
def test_every_finite_half_reads_as_its_float32(target, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = values[values.abs() < 1e15].nan_to_num()
    x = x[: len(x) // 19 * 19].view(1, -1, 1, 19).to(target.device)
    weights = [w.to(target.device) for w in (torch.ones(19), torch.zeros(19), torch.eye(19))]
    found = vtgfast.normed_linear(x, *weights)
    assert found.dtype == torch.float32
    # On a GPU the dtype of x may change the order of a sum, and the interpreter misreads subnormal bfloat16.
    slack = 1e-4 if target.backend == "triton" else 0
    torch.testing.assert_close(found, vtgfast.normed_linear(x.float(), *weights), rtol=0, atol=slack)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_half_that_is_not_finite_spoils_its_token(target, value):
    x = torch.tensor([[[[1, value, 2], [1, 2, 3]]]], dtype=torch.float16, device=target.device)
    found = vtgfast.normed_linear(x, *on(target, [1.0] * 3, [0.0] * 3, [[1.0] * 3]))
    assert found.isnan().flatten().tolist() == [True, False]


@only(lambda target: target.first_of_its_kind)
@pytest.mark.parametrize(
    "recipe",
    [
        {"C": 259, "E": 32},
        pytest.param({"C": 300, "E": 0, "dropout": 0.0}, marks=pytest.mark.full),
        pytest.param({"C": 64, "E": 35, "D": 260, "dropout": 0.0}, marks=pytest.mark.full),
        pytest.param({"C": 1030, "E": 33}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_channels_of_several_tiles(target, recipe):
    check(OP, target, dtype=torch.float16, B=2, T=3, mask="lengths", **recipe)


@only(lambda target: target.first_of_its_kind)
def test_float32_tokens_under_half_weights(target):
    case = OP.case(dtype=torch.float16)
    function = OP.bind(OP.public, case)
    results = run(lambda tensors: function(tensors | {"x": tensors["x"].float()}), case, target.device)
    OP.judge(case, results, target.device)


@only(lambda target: target.first_of_its_kind)
def test_a_mean_far_above_the_deviation(target):
    x = torch.randn(1, 2, 2, 100, generator=torch.Generator().manual_seed(0)) + 1000
    weights = [w.to(target.device) for w in (torch.ones(100), torch.zeros(100), torch.eye(100))]
    found = vtgfast.normed_linear(x.to(target.device), *weights).cpu()
    torch.testing.assert_close(found, torch.layer_norm(x.double(), (100,)).float(), rtol=0, atol=1e-3)


@only(lambda target: target.first_of_its_kind)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_adapter_takes_the_op_where_it_is_fused(target, compiled):
    adapter = Adapter(37, 5, 2, 3, MQOptions(width=24, heads=2)).to(target.device).eval()
    tokens, mask = torch.randn(2, 3, 3, 37).to(target.device), torch.ones(2, 3).bool().to(target.device)
    torch._dynamo.reset()
    form = adapter.map_video
    if compiled:
        form = torch.compile(form, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        found = form(tokens, mask)
    names = {event.name for event in profile.function_events}
    assert ("vtgfast::normed_linear_forward" in names) == target.fused
    torch.testing.assert_close(found, adapter.map_video_unfused(tokens, mask), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dropout", [1e-9, 0.1, 0.35, 0.5, 0.75, 0.99999])
def test_bits_are_drawn_at_the_rate(dropout):
    torch.manual_seed(0)
    keep, rate = draw_keep((20001, 3), dropout, torch.device("cpu"))
    assert rate == pytest.approx(dropout, abs=2**-12)
    dropped = 1 - unpack_bits(keep, 24).double().mean(0)
    assert (dropped - rate).abs().max() < 5 * (rate * (1 - rate) / len(keep)) ** 0.5


@slow_when_interpreted
def test_drawn_dropout_follows_the_seed_and_keeps_the_mean(target):
    def drawn(seed):
        torch.manual_seed(seed)
        x, ones = torch.zeros(1, 100, 10, 64, device=target.device), torch.ones(64, device=target.device)
        return vtgfast.normed_linear(x, ones, ones, ones[None] / 64, dropout=0.35)

    assert torch.equal(drawn(0), drawn(0))
    assert not torch.equal(drawn(0), drawn(1))
    assert drawn(0).mean().item() == pytest.approx(1, abs=0.015)


def test_drawn_dropout_compiles_to_one_graph(target):
    case = OP.case()
    tensors = {name: x for name, x in arguments(case, target.device).items() if name != "keep"}
    function, results = OP.bind(OP.public, case), []
    for version in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(version(tensors)["output"])
    torch.testing.assert_close(*results)
