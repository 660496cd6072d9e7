from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cuda.launch import launcher
from vtgfast.ops.cuda.wide import floats


def allocate(
    inputs: Any, training: bool, max_length: int | None, strict: bool
) -> tuple[list[Tensor], list[Tensor]]:
    start = inputs[0]
    batch = start.shape[0]
    first, last = start.new_empty(batch, dtype=torch.int64), start.new_empty(batch, dtype=torch.int64)
    return [first, last, floats(start, batch)], []


def forward(
    inputs: Any, outputs: list[Tensor], saved: list[Tensor], max_length: int | None, strict: bool
) -> None:
    start = inputs[0]
    batch, frames = start.shape
    window = frames if max_length is None else min(max_length + 1 - strict, frames)
    prefix = floats(start, batch, frames) if 0 < window < frames else None
    launcher(start)("span_argmax", batch, frames, strict, window, *inputs, prefix, *outputs)
