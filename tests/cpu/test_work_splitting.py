"""Sizes at which the kernels cut their work among threads, chunks of steps and blocks of frames."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vtgfast
from vtgfast.ops.cpu.dlpack import element_type


def results_and_gradients(module, inputs, extras, backend, dtype):
    module = module.to(dtype)
    leaves = [x.to(dtype).requires_grad_() for x in inputs]
    with vtgfast.use_backend(backend):
        with torch.no_grad():
            inferred = module(*leaves, *extras)
        found = module(*leaves, *extras)
    if isinstance(found, tuple):
        inferred, found = (torch.cat([x.flatten() for x in (y, *state)]) for y, state in (inferred, found))
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [inferred, found, *torch.autograd.grad(found, [*leaves, *module.parameters()], upstream)]


def check_on_threads(set_threads, module, inputs, *extras):
    dtype = element_type(torch.bfloat16)
    module, inputs = module.to(dtype), [x.to(dtype) for x in inputs]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    exact = results_and_gradients(module, inputs, extras, "reference", torch.float64)
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        found, again = (results_and_gradients(module, inputs, extras, "cpu", dtype) for _ in range(2))
        set_threads(1)
        for mine, repeated, wanted in zip(found, again, exact, strict=True):
            assert torch.equal(mine, repeated)
            assert (mine - wanted).norm() <= tolerance * wanted.norm(), f"{threads} threads"


@pytest.mark.parametrize("lengths", [[90, 0, 3, *range(40, 90, 2)], [0, 90, 2], [0, 0]])
def test_bilstm(isa, set_threads, lengths):
    torch.manual_seed(0)
    x = torch.randn(len(lengths), 90, 19)
    check_on_threads(set_threads, vtgfast.nn.BiLSTM(19, 21), [x], torch.tensor(lengths))


@pytest.mark.parametrize("batch", [1, 3])
def test_word_gate(isa, set_threads, batch):
    torch.manual_seed(0)
    inputs = [torch.randn(batch, 131, 70), torch.randn(batch, 19, 33)]
    masks = torch.rand(batch, 131) < 0.8, torch.rand(batch, 19) < 0.8
    check_on_threads(set_threads, vtgfast.nn.WordGate(70, 33), inputs, *masks)


def test_word_gate_where_huge_terms_cancel(isa, set_threads):
    """e^2a overflows and e^2q underflows, in some frames only, while tanh(a + q) is far from its limits."""
    torch.manual_seed(0)
    gate = vtgfast.nn.WordGate(20)
    for layer in (gate.frame, gate.word):
        torch.nn.init.eye_(layer.weight)
    frames, words = torch.randn(2, 40, 20), torch.randn(2, 5, 20)
    frames[:, 7:20] += 48
    words[0] -= 48
    check_on_threads(set_threads, gate, [frames, words])


SCORES = {
    "random": lambda ramp: torch.randn(2, *ramp.shape),
    "tied": lambda ramp: torch.randint(3, (2, *ramp.shape)).float(),
    "every block in doubt": lambda ramp: torch.stack([ramp, -ramp]),
    "ends lost in rounding": lambda ramp: torch.stack([1e8 + 0 * ramp, torch.rand(ramp.shape) * 9]),
    "subnormal": lambda ramp: torch.randn(2, *ramp.shape) * 1e-42,
}


@pytest.mark.parametrize("max_length", [None, 1, 63, 64, 129])
@pytest.mark.parametrize("scores", SCORES)
def test_spans(isa, set_threads, scores, max_length):
    torch.manual_seed(0)
    start, end = SCORES[scores](torch.arange(1400.0).expand(30, -1))
    mask = torch.rand(30, 1400) < torch.linspace(0, 1.5, 30)[:, None]
    options = {"max_length": max_length, "strict": max_length != 64}
    few = (slice(0, None, 7), slice(140))

    def search(backend):
        with vtgfast.use_backend(backend):
            best = vtgfast.span_argmax(start, end, mask=mask, **options)
            return *best, *vtgfast.span_topk(start[few], end[few], 6, mask=mask[few], nms_iou=0.3, **options)

    expected = search("reference")
    set_threads(3)
    for mine, wanted in zip(search("cpu"), expected, strict=True):
        assert torch.equal(mine, wanted)


def test_python_threads_do_not_share_scratch():
    torch.manual_seed(0)
    lstm, batches = vtgfast.nn.BiLSTM(32, 32), torch.randn(8, 4, 50, 32)

    def run(x):
        with vtgfast.use_backend("cpu"):
            return lstm(x)[0]

    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(batches, list(pool.map(run, batches)), strict=True):
            torch.testing.assert_close(found, run(x))


def test_subnormals_are_flushed_only_inside_the_kernels(set_threads):
    set_threads(2)
    with vtgfast.use_backend("cpu"):
        vtgfast.nn.BiLSTM(32, 32)(torch.randn(8, 50, 32))
    # Long enough to be shared among the threads that the kernel has just used.
    assert (torch.full((200_000,), 2e-38) / 4).view(torch.int32).all()
