"""The padded form against one torch.nn.LSTM call a row. On the CPU this checks its logic, not cuDNN."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from tests.support.processes import assert_passes_alone
from vtgfast.ops.cudnn.bilstm import bilstm
from vtgfast.reference.bilstm import bilstm as reference_bilstm

LENGTHS = [4, 0, 7, 1, 7, 3, 6, 2]
FRAMES = 7

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Problem:
    def __init__(self, device, dtype=torch.float32, width=13, hidden=6, layers=2, lengths=LENGTHS):
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(width, hidden, layers, batch_first=True, bidirectional=True)
        self.sizes, self.lengths = (hidden, layers), torch.tensor(lengths)
        self.padding = torch.arange(FRAMES) >= self.lengths[:, None]
        x = torch.randn(len(lengths), FRAMES, width).masked_fill(self.padding[..., None], torch.nan)
        self.x = x.to(device, dtype).requires_grad_()
        self.weights = [w.detach().to(device).requires_grad_() for w in self.lstm.parameters()]
        d_output = torch.randn(len(lengths), FRAMES, 2 * hidden).masked_fill(
            self.padding[..., None], torch.nan
        )
        d_states = torch.randn(2, 2 * layers, len(lengths), hidden)
        self.upstream = [g.to(device, dtype) for g in (d_output, *d_states)]

    def forward(self, lengths, dropout=0.0, training=False):
        return bilstm(self.x, lengths, self.weights, *self.sizes, dropout, training)

    def with_gradients(self, outputs):
        gradients = torch.autograd.grad(outputs, [self.x, *self.weights], self.upstream)
        return [y.detach() for y in (*outputs, *gradients)]

    def check(self, found, tolerance=1e-5):
        lstm, x = copy.deepcopy(self.lstm).double(), self.x.detach().cpu().double().requires_grad_()
        outputs = [torch.zeros(g.shape, dtype=torch.float64) for g in self.upstream]
        for i, n in enumerate(self.lengths.tolist()):
            if n:
                outputs[0][i, :n], (outputs[1][:, i], outputs[2][:, i]) = lstm(x[i, :n])
        upstream = [g.cpu().double() for g in self.upstream]
        exact = [*outputs, *torch.autograd.grad(outputs, [x, *lstm.parameters()], upstream)]
        for i, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
            assert (ours.cpu() - theirs).norm() <= tolerance * theirs.norm(), f"result {i}"
        for zeros in (found[0], found[3]):
            assert not zeros.cpu()[self.padding].any()


@devices
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
@pytest.mark.parametrize(("width", "hidden"), [(13, 6), (128, 128)])
def test_matches_each_row_alone(device, dtype, tolerance, width, hidden):
    """In eval mode, with NaN in the padding and its gradient. TF32 would miss the float32 tolerance."""
    problem = Problem(device, dtype, width, hidden)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*contiguous chunk")
        with torch.autocast(device, torch.bfloat16):
            outputs = problem.forward(problem.lengths)
        found = problem.with_gradients(outputs)
    assert all(y.dtype == dtype for y in outputs)
    problem.check(found, tolerance)


@devices
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_initial_state(device, compiled):
    problem = Problem(device)
    hx = [torch.randn_like(like).requires_grad_() for like in problem.upstream[1:]]
    x, lengths, weights = problem.x, problem.lengths, problem.weights
    run = torch.compile(bilstm, fullgraph=True, backend="aot_eager") if compiled else bilstm
    found = run(x, lengths, weights, *problem.sizes, 0.0, False, hx)
    expected = reference_bilstm(x, weights, lengths=lengths, hx=hx)
    gradients = [torch.autograd.grad(y, [x, *weights, *hx], problem.upstream) for y in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-5)


def _tf32_readings():
    backends, cudnn = torch.backends, torch.backends.cudnn
    try:
        legacy = cudnn.allow_tf32
    except RuntimeError:  # PyTorch refuses once the old and the new settings disagree
        legacy = "raises"
    owners = backends, cudnn, cudnn.rnn, cudnn.conv, backends.cuda.matmul, backends.mkldnn
    return legacy, *(owner.fp32_precision for owner in owners)


def _tf32_readings_under_later_settings():
    """A setting reads as its parent unless it has a value of its own, so only changing the parents tells."""
    found = [_tf32_readings()]
    for owner, value in itertools.product((torch.backends, torch.backends.cudnn), ("ieee", "tf32", "none")):
        owner.fp32_precision = value
        found.append(_tf32_readings())
    return found


def check_tf32_settings_survive():
    cudnn, values = torch.backends.cudnn, ("none", "ieee", "tf32")
    problem, lstm, during = Problem("cpu", layers=1), torch.lstm, []

    def watched_lstm(*arguments):
        during.append(cudnn.rnn.fp32_precision)
        results = lstm(*arguments)
        results[2].grad_fn.register_hook(lambda *_: during.append(cudnn.rnn.fp32_precision))
        return results

    # PyTorch's initial state comes first, since nothing brings it back.
    changes = [(cudnn, "enabled", True)]
    changes += [(cudnn.rnn, "fp32_precision", value) for value in values]
    changes += [(cudnn, "allow_tf32", allowed) for allowed in (True, False)]
    for change, *parents in itertools.product(changes, values, values):
        setattr(*change)
        torch.backends.fp32_precision, cudnn.fp32_precision = parents
        expected = _tf32_readings_under_later_settings()
        torch.backends.fp32_precision, cudnn.fp32_precision = parents
        during.clear()
        with mock.patch.object(torch, "lstm", watched_lstm):
            problem.with_gradients(problem.forward(problem.lengths))
        assert len(during) == 2, "forward and backward"
        assert "tf32" not in during, (change, parents)
        assert _tf32_readings_under_later_settings() == expected, (change, parents)


def test_tf32_is_off_for_the_call_and_the_users_settings_survive():
    assert_passes_alone(__name__, "check_tf32_settings_survive")


@devices
def test_no_lengths_means_full_rows(device):
    problem = Problem(device, layers=1, lengths=[FRAMES] * 2)
    problem.check(problem.with_gradients(problem.forward(None)))


@devices
def test_nan_in_a_real_frame_stays_in_its_row_and_out_of_the_padding(device):
    problem = Problem(device)
    problem.x.detach()[0, 1] = torch.nan
    output = problem.forward(problem.lengths)[0].cpu()
    assert output[0, 1].isnan().all()
    assert output[1:].isfinite().all()
    assert not output[problem.padding].any()


@devices
def test_dropout_acts_between_layers_in_training(device):
    problem = Problem(device)
    plain, evaluated = (problem.forward(problem.lengths, dropout=p)[1] for p in (0.0, 0.5))
    trained = problem.forward(problem.lengths, dropout=0.5, training=True)[1]
    torch.testing.assert_close(evaluated, plain)
    torch.testing.assert_close(trained[:2], plain[:2])
    assert F.l1_loss(trained[2:], plain[2:]) > 1e-3


@devices
def test_both_passes_have_a_range(device):
    problem = Problem(device)
    with (
        vtgfast.use_ranges(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace,
    ):
        found = problem.with_gradients(problem.forward(problem.lengths))
    assert {"bilstm.forward", "bilstm.backward"} <= {event.name for event in trace.events()}
    problem.check(found)


@devices
def test_compiles_whole(device):
    problem = Problem(device)
    compiled = torch.compile(problem.forward, fullgraph=True, backend="aot_eager")
    problem.check(problem.with_gradients(compiled(problem.lengths)))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        problem = Problem("cuda", torch.float16, 128, 128)
        lengths = torch.ones_like(problem.lengths, device="cuda")
        problem.with_gradients(problem.forward(lengths))
        with torch.cuda.graph(graph, stream=stream):
            found = problem.with_gradients(problem.forward(lengths))
        lengths.copy_(problem.lengths)
        graph.replay()
        problem.check(found, 4e-3)
