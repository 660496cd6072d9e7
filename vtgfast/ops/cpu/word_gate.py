from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import run_backward, run_forward
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    frames, words = inputs[:2]
    outputs = [frames.new_empty(frames.shape)]
    if not training:
        return outputs, []
    (batch, frame_count, width), word_count, terms = frames.shape, words.shape[1], inputs[2].shape[0]
    # The frames' terms, the words' two terms, and the attention.
    shapes = (batch, frame_count, terms), (batch, word_count, terms + width), (batch, frame_count, word_count)
    return outputs, [frames.new_empty(shape, dtype=torch.float32) for shape in shapes]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
    run_forward("word_gate", inputs, outputs, saved)


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    return [*run_backward("word_gate", (inputs, saved, grads), inputs[:8], needs[:8]), None, None]
