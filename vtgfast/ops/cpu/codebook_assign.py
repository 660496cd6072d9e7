from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import run_backward, run_forward
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    z, count = inputs[0], inputs[1].shape[0]
    indices, counts = z.new_empty(z.shape[:2], dtype=torch.int64), z.new_empty(count, dtype=torch.int64)
    losses = [z.new_empty((), dtype=torch.float32) for _ in range(2)]
    outputs = [indices, z.new_empty(z.shape), *losses, counts]
    if not training:
        return outputs, []
    # The codes, and indices that the caller cannot change.
    return outputs, [z.new_empty((count, z.shape[2]), dtype=torch.float32), torch.empty_like(indices)]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
    run_forward("codebook_assign", inputs, outputs, saved[:1])
    if saved:
        saved[1].copy_(outputs[0])


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    return [*run_backward("codebook_assign", (inputs, saved, grads[1:4]), inputs[:4], needs[:4]), None]
