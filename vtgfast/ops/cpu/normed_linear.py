from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vtgfast.ops import native
from vtgfast.ops.cpu.dlpack import capsules, deliver, element_type, gradient_buffers, staging
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool, relu: bool, dropout: float) -> tuple[list[Tensor], list[Tensor]]:
    weight, x = inputs[:2]
    return [weight.new_empty((*x.shape[:3], weight.shape[0]))], []


def forward(inputs: Any, outputs: list[Tensor], saved: list[Tensor], relu: bool, dropout: float) -> None:
    element = element_type(inputs[0].dtype)
    staged = staging(outputs, element)
    native.module().cpu.normed_linear_forward(
        _capsules(inputs, element), capsules(staged, element), relu, dropout, torch.get_num_threads()
    )
    deliver(staged, outputs)


def backward(
    inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], relu: bool, dropout: float
) -> Tensors:
    element = element_type(inputs[0].dtype)
    found = gradient_buffers(inputs[:5], [needs[0], False, *needs[2:5]])
    found[1:2] = gradient_buffers(inputs[1:2], needs[1:2], element)
    groups = _capsules(inputs, element), capsules(grads, element), capsules(found, element)
    native.module().cpu.normed_linear_backward(*groups, relu, dropout, torch.get_num_threads())
    narrowed = [None if grad is None else grad.to(x.dtype) for grad, x in zip(found, inputs, strict=False)]
    return [*narrowed, None, None, None]


def _capsules(inputs: Any, element: torch.dtype) -> tuple[Any, ...]:
    """The tokens go in their own dtype: a float32 copy would be the largest tensor of a step."""
    weight, x, norm_weight, norm_bias, bias, extra, keep, mask = inputs
    extra = None if extra is None else extra.float()
    return (to_dlpack(x), *capsules((weight, norm_weight, norm_bias, bias, extra, keep, mask), element))
