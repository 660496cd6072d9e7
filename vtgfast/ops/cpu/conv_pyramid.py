from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import run_backward, run_forward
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
    run_forward("conv_pyramid", inputs, outputs, saved, tuple(depths))


def backward(
    inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], depths: Sequence[int]
) -> Tensors:
    return run_backward("conv_pyramid", (inputs, saved, grads[:1]), inputs, needs, tuple(depths))
