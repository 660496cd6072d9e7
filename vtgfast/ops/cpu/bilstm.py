"""One layer. The inputs are x, lengths, w_ih, w_hh, b_ih, b_hh for each direction, source, h_0 and c_0."""

from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import run_backward, run_forward
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    x, hidden = inputs[0], inputs[3].shape[1]
    batch, frame_count = (x if inputs[10] is None else inputs[10]).shape[:2]
    state = (2, batch, hidden)
    outputs = [x.new_empty((batch, frame_count, 2 * hidden)), x.new_empty(state), x.new_empty(state)]
    # Each direction's gates, then each one's cells.
    widths = (4 * hidden, 4 * hidden, hidden, hidden) if training else ()
    return outputs, [x.new_empty((batch, frame_count, width), dtype=torch.float32) for width in widths]


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
    run_forward("bilstm", inputs, outputs, saved)


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    # A direction's two biases have the same gradient, which the kernel finds once.
    x, *weights, h_0, c_0 = run_backward(
        "bilstm",
        (inputs, saved, grads),
        [inputs[0], *inputs[2:5], *inputs[6:9], *inputs[11:]],
        [needs[0], *needs[2:4], any(needs[4:6]), *needs[6:8], any(needs[8:10]), *needs[11:]],
    )
    ahead, back = (bias if bias is None else bias.clone() for bias in (weights[2], weights[5]))
    return [x, None, *weights[:3], ahead, *weights[3:], back, None, h_0, c_0]
