from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import call, deliver, gradient_buffers, narrowed, staging
from vtgfast.ops.fused import Tensors

_FRAME_TERMS = 13  # of D channels, beside the hidden layer
_FIRST_WEIGHT, _EXPAND = 6, 22


def allocate(inputs: Any, training: bool, heads: int) -> tuple[list[Tensor], list[Tensor]]:
    """Inference works in the saved tensors too."""
    x, words = inputs[:2]
    width, hidden = x.shape[2], inputs[_EXPAND].shape[0]
    shapes = (*x.shape[:2], _FRAME_TERMS * width + hidden), (*words.shape[:2], 2 * width)
    return [x.new_empty(x.shape)], [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], heads: int) -> None:
    staged = staging(outputs)
    call("temporal_layer_forward", (inputs, staged, saved), heads)
    deliver(staged, outputs)


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], heads: int) -> Tensors:
    learned = [*inputs[:2], *inputs[_FIRST_WEIGHT:]]
    found = gradient_buffers(learned, [True] * len(learned))
    call("temporal_layer_backward", (inputs, saved, grads, found), heads)
    grad_x, grad_words, *grad_weights = narrowed(found, inputs[0].dtype)
    return [grad_x, grad_words, None, None, None, None, *grad_weights]
