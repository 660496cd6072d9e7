from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vtgfast.ops import native
from vtgfast.ops.cpu.dlpack import call
from vtgfast.ops.fused import Tensors


def empty_spans(like: Tensor, *shape: Any) -> list[Tensor]:
    first = like.new_empty(*shape, dtype=torch.int64)
    return [first, torch.empty_like(first), torch.empty_like(first, dtype=torch.float32)]


def allocate(
    inputs: Any, training: bool, max_length: int | None, strict: bool
) -> tuple[list[Tensor], list[Tensor]]:
    return empty_spans(inputs[0], inputs[0].shape[0]), []


def forward(
    inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], max_length: int | None, strict: bool
) -> None:
    call("span_argmax", (inputs, outputs), max_length, strict)


def search(
    start: Tensor, end: Tensor, mask: Tensor | None, max_length: int | None, strict: bool
) -> list[Tensor]:
    """`allocate` and `forward` for float32, without the detours that show in so short an op."""
    outputs = first, last, score = empty_spans(start, start.shape[0])
    native.module().cpu.span_argmax(
        (to_dlpack(start), to_dlpack(end), None if mask is None else to_dlpack(mask)),
        (to_dlpack(first), to_dlpack(last), to_dlpack(score)),
        max_length,
        strict,
        torch.get_num_threads(),
    )
    return outputs
