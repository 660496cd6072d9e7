"""Ops in a process that was forked after its parent had used its threads."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.stress.calls import assert_same, both_passes
from tests.support import processes
from tests.support.ops import ALL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="PyTorch forks its workers only on Linux")

_PATIENCE = 60  # seconds


def _cases():
    # With half precision and gaps, PyTorch's own threads copy the tensors on their way to the kernels.
    return [
        op.case(**op.threaded, **recipe)
        for op in ALL
        for recipe in ({}, {"dtype": torch.float16, "layout": "gapped"})
    ]


def _results(cases, threads):
    torch.set_num_threads(threads)
    return [both_passes(case) for case in cases]


def _in_a_child(work, *arguments):
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    child.join(_PATIENCE)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hung" if status is None else f"the child ended with {status}"


def _repeat(cases, expected, generations):
    for case, results in zip(cases, expected, strict=True):
        assert_same(both_passes(case), results, case)
    assert len(os.listdir("/proc/self/task")) > 1, "the ops did not use threads"
    if generations:
        _in_a_child(_repeat, cases, expected, generations - 1)
        _repeat(cases, expected, 0)


def check_plain_forks():
    cases = _cases()
    _repeat(cases, _results(cases, 2), generations=2)


def check_forks_beside_a_busy_thread():
    cases, done = _cases(), threading.Event()
    expected = _results(cases, 2)

    def keep_busy():
        while not done.is_set():
            _repeat(cases, expected, 0)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(10):
                _in_a_child(_repeat, cases, expected, 0)
        finally:
            done.set()
        busy.result()


def check_data_workers():
    cases = _cases()
    alone = _results(cases, 1)
    for threads, expected in ((1, alone), (2, _results(cases, 2))):
        loader = torch.utils.data.DataLoader(
            cases,
            batch_size=None,
            collate_fn=both_passes,
            num_workers=2,
            timeout=_PATIENCE,
            multiprocessing_context="fork",
            worker_init_fn=(lambda _: torch.set_num_threads(2)) if threads == 2 else None,
        )
        for case, found, results in zip(cases, loader, expected, strict=True):
            assert_same(found, results, case)


def test_children_and_grandchildren_keep_their_threads():
    processes.assert_passes_alone(__name__, "check_plain_forks")


@pytest.mark.full
def test_a_fork_while_another_thread_is_in_an_op():
    processes.assert_passes_alone(__name__, "check_forks_beside_a_busy_thread")


def test_data_workers():
    processes.assert_passes_alone(__name__, "check_data_workers")


_LATE_IMPORT = """
import os, torch
torch.set_num_threads(2)
torch.ones(10**6).exp()
if os.fork() == 0:
    import vtgfast
    torch.set_num_threads(1)
    scores = torch.arange(1000.0).expand(100, -1)
    assert (vtgfast.span_argmax(scores, scores).start == 998).all()
    if os.fork() == 0:
        os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.full
def test_a_child_that_imports_vtgfast_itself_can_still_fork():
    """Its parent's threads are gone but still on record, so waiting for them to end would hang."""
    done = processes.run([sys.executable, "-c", _LATE_IMPORT], _PATIENCE)
    assert done.returncode == 0, done.stdout
