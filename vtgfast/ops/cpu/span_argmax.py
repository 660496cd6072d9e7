from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import native
from vtgfast.ops.cpu.dlpack import capsules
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
    # Not through `dlpack.call`: this op is so short that the detour shows.
    native.module().cpu.span_argmax(
        capsules(inputs), capsules(outputs), max_length, strict, torch.get_num_threads()
    )
