"""What this machine can do at best, on PyTorch's threads."""

import time
from collections.abc import Callable

import torch

from vtgfast.ops import native


def multiply_add_peak() -> float:
    """Float32 operations a second, with nothing but registers to feed them."""
    return _best_rate(lambda: native.module().cpu.multiply_add_burst(3_000_000, torch.get_num_threads()))


def memory_bandwidth() -> float:
    """Bytes read a second, from an array far larger than any cache."""
    array = torch.ones(2**28)

    def read() -> float:
        array.sum()
        return array.nbytes

    return _best_rate(read)


def _best_rate(work: Callable[[], float]) -> float:
    best = 0.0
    for _ in range(10):
        began = time.perf_counter()
        best = max(best, work() / (time.perf_counter() - began))
    return best
