from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import native
from vtgfast.ops.cpu.handover import capsules, deliver, gradient_buffers, narrowed, staging
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool, depths: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    x = inputs[0]
    batch, frames, width = x.shape
    positions = sum(frames // 2**depth for depth in depths)
    outputs = [x.new_empty((batch, positions, width)), x.new_empty((batch, positions), dtype=torch.bool)]
    if not training:
        return outputs, []
    # Every stage's normalised rows, and their scales.
    rows = sum(frames // 2**depth * (2**depth - 1) for depth in depths)
    return outputs, [
        x.new_empty(shape, dtype=torch.float32) for shape in ((batch, rows, width), (batch, rows))
    ]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], depths: Sequence[int]) -> None:
    staged = staging(outputs)
    native.module().cpu.conv_pyramid_forward(
        capsules(inputs), capsules(staged), capsules(saved), tuple(depths), torch.get_num_threads()
    )
    deliver(staged, outputs)


def backward(
    inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], depths: Sequence[int]
) -> Tensors:
    found = gradient_buffers(inputs, needs)
    groups = capsules(inputs), capsules(saved), capsules(grads[:1]), capsules(found)
    native.module().cpu.conv_pyramid_backward(*groups, tuple(depths), torch.get_num_threads())
    return narrowed(found, inputs[0].dtype)
