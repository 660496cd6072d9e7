from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import call, deliver, gradient_buffers, narrowed, staging
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Inference works in the saved tensor too."""
    x, output_weight = inputs[0], inputs[3]
    return [x.new_empty((*x.shape[:2], output_weight.shape[0]))], [x.new_empty(x.shape, dtype=torch.float32)]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
    staged = staging(outputs)
    call("conv_head_forward", (inputs, staged, saved))
    deliver(staged, outputs)


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    found = gradient_buffers(inputs[:5], [True] * 5)
    call("conv_head_backward", (inputs, saved, grads, found))
    return [*narrowed(found, inputs[0].dtype), None, None]
