"""Prints the megabytes that one gate call and its backward pass add to peak memory. Linux only."""

from pathlib import Path

import torch

import vtgfast


def megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def main() -> None:
    gate = vtgfast.nn.WordGate(512)
    frames, words = (torch.randn(32, length, 512, requires_grad=True) for length in (240, 25))
    upstream = torch.randn_like(frames)
    with vtgfast.use_backend("cpu"):
        # A tiny call first, so that loading code is not counted.
        gate(torch.randn(1, 1, 512), torch.randn(1, 1, 512)).backward(upstream[:1, :1])
        gate.zero_grad()
        before = megabytes("VmRSS")
        gate(frames, words).backward(upstream)
    print(megabytes("VmHWM") - before)


if __name__ == "__main__":
    main()
