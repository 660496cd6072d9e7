"""`python -m benchmarks.memory OP` prints the megabytes that a call and its backward pass add to peak memory.

That includes the output and the gradients. Linux only.
"""

import ctypes
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

import vtgfast


def peak_megabytes(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """What each call adds to this process's resident memory at its peak. Empty without Linux and glibc."""
    if platform.libc_ver()[0] != "glibc":
        return {}
    found = {}
    for name, call in calls.items():
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = _megabytes("VmRSS")
        call()
        found[name] = _megabytes("VmHWM") - before
    return found


def added_megabytes(op: str) -> float:
    # A new process, in which no memory freed by earlier work can be used again unseen.
    command = [sys.executable, "-m", "benchmarks.memory", op]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True))


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def _codes(tiny: bool) -> list[Tensor]:
    z, codebook, weight, bias = _leaves(
        (1, 1, 256) if tiny else (8, 7200, 256), (8 if tiny else 8192, 256), (256, 256), (256,)
    )
    weight.detach().div_(16)
    return [z, codebook, weight, bias]


def word_gate(tiny: bool) -> Callable[[], None]:
    gate = vtgfast.nn.WordGate(512)
    frames, words = _leaves(*([(1, 1, 512)] * 2 if tiny else [(32, 240, 512), (32, 25, 512)]))
    upstream = torch.randn_like(frames)
    return lambda: gate(frames, words).backward(upstream)


def codebook_assign(tiny: bool) -> Callable[[], None]:
    inputs = _codes(tiny)
    upstream = [torch.randn_like(inputs[0]), torch.ones(()), torch.ones(())]
    return lambda: torch.autograd.backward(vtgfast.codebook_assign(*inputs)[1:4], upstream)


def soft_assign(tiny: bool) -> Callable[[], None]:
    inputs = _codes(tiny)
    upstream = torch.randn_like(inputs[0])
    # A temperature at which many codes count, which takes the most memory.
    return lambda: vtgfast.soft_assign(*inputs, temperature=32.0).backward(upstream)


def _megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def main(op: str) -> None:
    prepare = {f.__name__: f for f in (word_gate, codebook_assign, soft_assign)}[op]
    with vtgfast.use_backend("cpu"):
        prepare(tiny=True)()  # so that loading code is not counted
        both_passes = prepare(tiny=False)
        before = _megabytes("VmRSS")
        both_passes()
    print(_megabytes("VmHWM") - before)


if __name__ == "__main__":
    main(sys.argv[1])
