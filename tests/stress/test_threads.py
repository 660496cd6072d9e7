"""Ops called from several Python threads at once."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vtgfast
from tests.stress.calls import OPS, assert_same, both_passes
from tests.support import processes
from tests.support.integration import KernelCalls
from tests.support.ops import ALL
from tests.support.running import arguments, gradients, upstream_gradients
from vtgfast.ops import ranges
from vtgfast.ops.cudnn import precision

_THREADS = 4


def check_side_by_side(rounds):
    """The threads make the process's first calls, so they also meet in its lazy imports."""
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    cases = [[op.case(**op.threaded, seed=seed) for op in ALL] for seed in range(_THREADS)]
    together = threading.Barrier(_THREADS, timeout=120)

    def work(own):
        found, shuffling = [], random.Random(own[0].recipe["seed"])
        for turn in range(rounds):
            # All in the same op at first, and then each in another.
            for case in shuffling.sample(own, len(own)) if turn else own:
                if turn == 0:
                    together.wait()
                found.append((case, both_passes(case)))
        return found

    with ThreadPoolExecutor(_THREADS) as pool:
        found = [pair for pairs in pool.map(work, cases) for pair in pairs]
    expected = {id(case): both_passes(case) for own in cases for case in own}
    assert len(found) == rounds * len(expected)
    for case, results in found:
        assert_same(results, expected[id(case)], case)


@pytest.mark.parametrize("rounds", [3, pytest.param(30, marks=pytest.mark.full)])
def test_every_op_gives_the_bits_that_it_gives_alone(rounds):
    processes.assert_passes_alone(__name__, "check_side_by_side", rounds)


@pytest.mark.parametrize("op", [op for op in ALL if op.differentiable], ids=lambda op: op.name)
def test_one_graph_is_differentiated_by_several_threads(op):
    case = op.case(**op.threaded)
    tensors = arguments(case, "cpu")
    outputs = op.bind(op.public, case)(tensors)
    upstream = upstream_gradients(case, outputs)

    def backward(_):
        return gradients(case, tensors, outputs, upstream, retain_graph=True)

    with ThreadPoolExecutor(_THREADS) as pool:
        for found in pool.map(backward, range(2 * _THREADS), timeout=120):
            assert_same(found, backward(0), case)


@contextlib.contextmanager
def _another_thread():
    """`run(function, *arguments)`, always on the same other thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result(timeout=120)


def _kernels_run_by(work):
    with KernelCalls() as calls:
        work()
    return calls.seen


def test_each_thread_has_its_own_back_end():
    def call():
        both_passes(OPS["soft_assign"].case())

    fused = {("forward", "cpu"), ("backward", "cpu")}
    with _another_thread() as elsewhere, contextlib.ExitStack() as here:
        theirs = vtgfast.use_backend("cpu")
        here.enter_context(vtgfast.use_backend("reference"))
        assert elsewhere(_kernels_run_by, call) == fused
        elsewhere(theirs.__enter__)
        assert _kernels_run_by(call) == set()
        here.close()
        elsewhere(theirs.__exit__, None, None, None)
        assert _kernels_run_by(call) == elsewhere(_kernels_run_by, call) == fused


@pytest.mark.parametrize(("backend", "expected"), [("cpu", {("backward", "cpu")}), ("reference", set())])
def test_a_backward_pass_in_another_thread_keeps_the_back_end(backend, expected):
    with vtgfast.use_backend(backend):
        loss = vtgfast.soft_assign(torch.ones(1, 2, 3, requires_grad=True), torch.eye(3)).sum()
    with _another_thread() as elsewhere:
        assert elsewhere(_kernels_run_by, loss.backward) == expected


@pytest.mark.parametrize(
    ("block", "setting", "value"),
    [
        (vtgfast.use_ranges, lambda: ranges.on, True),
        (precision.without_tf32, lambda: torch.backends.cudnn.rnn.fp32_precision, "ieee"),
    ],
    ids=["use_ranges", "TF32"],
)
def test_a_shared_setting_holds_until_the_last_thread_leaves(block, setting, value):
    before, theirs = setting(), block()
    assert before != value
    with _another_thread() as elsewhere:
        with block():
            elsewhere(theirs.__enter__)
        during = setting()
        elsewhere(theirs.__exit__, None, None, None)
    assert (during, setting()) == (value, before)
