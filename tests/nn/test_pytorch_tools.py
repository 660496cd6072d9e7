"""The modules under adapters, hooks, pruning, quantization, the meta device and `torch.func`."""

import copy

import pytest
import torch
from torch.testing import assert_close

import vtgfast
from tests.support.alterations import ALTERATIONS, adapt, alter, scale, weighted_layers
from tests.support.ops import ALL
from tests.support.running import arguments, detached
from vtgfast import nn

LENGTHS = torch.tensor([7, 0, 5])
MASK = torch.arange(7) < LENGTHS[:, None]
CASES = {
    "gate": (
        lambda: nn.WordGate(6, 4, attention_size=5),
        lambda m, x: m(x, x[:, 4:, :4], MASK, MASK[:, 4:].long()),
    ),
    "codebook": (lambda: nn.Codebook(9, 6), lambda m, x: m(x, MASK).quantized + m.mix(x, MASK)),
    "pyramid": (lambda: nn.ConvPyramid(6), lambda m, x: m(x, LENGTHS).features),
    "lstm": (lambda: nn.BiLSTM(6, 3), lambda m, x: m(x, LENGTHS)[0]),
}
WITH_LAYERS = ["gate", "codebook", "pyramid"]


def build(name):
    torch.manual_seed(0)
    make, ask = CASES[name]
    return make(), ask, torch.randn(3, 7, 6).masked_fill(~MASK[..., None], torch.nan)


@pytest.mark.parametrize("alteration", ALTERATIONS, ids=lambda x: x.__name__)
@pytest.mark.parametrize("name", WITH_LAYERS)
def test_an_altered_layer_takes_effect(name, alteration):
    module, ask, x = build(name)
    x.requires_grad_()
    for path in weighted_layers(module)[:4]:
        expected = ask(alter(copy.deepcopy(module), path, scale), x)
        altered, frozen = (alter(m, path, alteration) for m in (copy.deepcopy(module), nn.freeze(module)))
        for _ in range(2):  # a pruned weight's graph serves one step
            found = ask(altered, x)
            found.square().sum().backward()
        assert_close(found, expected)
        assert_close(x.grad / 2, torch.autograd.grad(expected.square().sum(), x)[0], rtol=1e-4, atol=1e-4)
        x.grad = None
        with torch.no_grad():
            assert_close(ask(frozen, x), expected)
        if alteration is adapt:
            assert altered.get_submodule(path).factor.grad != 0


@pytest.mark.parametrize("name", WITH_LAYERS)
def test_an_altered_module_keeps_autocasts_dtype(name):
    module, ask, x = build(name)
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            ask(alter(module, weighted_layers(module)[1 - len(weighted_layers(module))], adapt), x).dtype
            == torch.bfloat16
        )


def test_a_layer_of_other_settings_takes_effect():
    gate, ask, x = build("gate")
    expected, gate.word.bias = ask(gate, x), torch.nn.Parameter(torch.ones(5))
    gate.frame.bias.data -= 1
    assert_close(ask(gate, x), expected)

    pyramid, ask, x = build("pyramid")
    pyramid.levels[1][0].norm.eps = 1e12
    assert ask(pyramid, x)[:, 7:10].abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.skipif(not hasattr(torch.ao, "quantization"), reason="needs torch.ao.quantization")
@pytest.mark.parametrize("name", ["gate", "codebook"])
def test_dynamic_quantization(name):
    module, ask, x = build(name)
    found, expected = ask(torch.ao.quantization.quantize_dynamic(module), x), ask(module, x)
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", CASES)
def test_a_start_on_the_meta_device(name):
    with torch.device("meta"):
        module = CASES[name][0]()
    for weight in module.to_empty(device="cpu").parameters():
        weight.data.fill_(torch.nan)
    torch.manual_seed(0)
    module.apply(lambda part: getattr(part, "reset_parameters", bool)())
    for weight, usual in zip(module.parameters(), build(name)[0].parameters(), strict=True):
        assert weight.square().mean().item() == pytest.approx(usual.square().mean().item(), rel=3)


@pytest.mark.parametrize("op", [op for op in ALL if op.differentiable], ids=lambda op: op.name)
@pytest.mark.parametrize("ranges", [False, True])
def test_func_grad(op, ranges):
    case = op.case()
    tensors = arguments(case, "cpu")

    def loss(inputs):
        outputs = op.bind(op.public, case)(tensors | inputs).values()
        return sum(x.square().mean() for x in outputs if x.is_floating_point())

    inputs = {name: tensors[name] for name in case.needs}
    expected = torch.autograd.grad(loss(inputs), list(inputs.values()))
    with vtgfast.use_ranges(ranges):
        found = torch.func.grad(loss)(detached(inputs))
    assert_close(tuple(found.values()), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("op", ALL, ids=lambda op: op.name)
def test_vmap_over_every_argument(op):
    cases = [op.case(seed=seed) for seed in (0, 1)]
    function, calls = op.bind(op.public, cases[0]), [detached(arguments(case, "cpu")) for case in cases]
    found = torch.vmap(function)({name: torch.stack([call[name] for call in calls]) for name in calls[0]})
    for place, call in enumerate(calls):
        assert_close({name: x[place] for name, x in found.items()}, function(call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_per_sample_gradients(name):
    module, ask, x = build(name)
    xs = torch.stack([x, -x])

    class Loss(torch.nn.Module):
        def forward(self, x):
            return ask(self.module, x).square().sum()

    loss = Loss()
    loss.module = module
    gradient = torch.func.grad(lambda weights, x: torch.func.functional_call(loss, weights, x))
    found = torch.vmap(gradient, (None, 0))(dict(loss.named_parameters()), xs)
    expected = torch.autograd.grad(loss(xs[1]), list(loss.parameters()), materialize_grads=True)
    assert_close(tuple(x[1] for x in found.values()), expected, rtol=1e-4, atol=1e-4)
