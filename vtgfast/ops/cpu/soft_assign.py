from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import run_backward, run_forward
from vtgfast.ops.fused import Tensors
from vtgfast.ops.soft_assign import allocate_kept, kept_rows

_MOST_LISTED = 64  # kMostListed in csrc/cpu/kernels.h


def allocate(inputs: Any, training: bool, temperature: float) -> tuple[list[Tensor], list[Tensor]]:
    z, count = inputs[0], inputs[1].shape[0]
    outputs = [z.new_empty(z.shape)]
    if not training:
        return outputs, []
    batch, frames, width = z.shape
    # The codes; then by frame, how many hold its weight, which they are, and their weights.
    # Where they are too many to list, the frame's nearness to every code.
    return outputs, [
        z.new_empty((count, width), dtype=torch.float32),
        z.new_empty((batch, frames), dtype=torch.int32),
        z.new_empty((batch, frames, _MOST_LISTED), dtype=torch.int32),
        z.new_empty((batch, frames, _MOST_LISTED), dtype=torch.float32),
        # bfloat16 products find it again sooner than memory gives it back.
        z.new_empty(0, dtype=torch.float32) if z.dtype == torch.bfloat16 else allocate_kept(z, count),
    ]


def _unpacked(inputs: Any, saved: list[Tensor]) -> Tensors:
    return *saved[:-1], kept_rows(saved[-1], inputs[0], inputs[1].shape[0])


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], temperature: float) -> None:
    run_forward("soft_assign", inputs, outputs, saved and _unpacked(inputs, saved), temperature)


def backward(
    inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], temperature: float
) -> Tensors:
    groups = inputs, _unpacked(inputs, saved), grads
    return [*run_backward("soft_assign", groups, inputs[:4], needs[:4], temperature), None]
