from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import native
from vtgfast.ops.cpu.handover import capsules, deliver, gradient_buffers, narrowed, staging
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
    staged = staging(outputs)
    native.module().cpu.codebook_assign_forward(
        capsules(inputs), capsules(staged), capsules(saved[:1]), torch.get_num_threads()
    )
    deliver(staged, outputs)
    if saved:
        saved[1].copy_(outputs[0])


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    found = gradient_buffers(inputs[:4], needs[:4])
    native.module().cpu.codebook_assign_backward(
        capsules(inputs), capsules(saved), capsules(grads[1:4]), capsules(found), torch.get_num_threads()
    )
    return [*narrowed(found, inputs[0].dtype), None]
