"""Tensors on their way to and from the C++ kernels, which compute in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vtgfast.ops import native
from vtgfast.ops.fused import Tensors

_HALVES = (torch.float16, torch.bfloat16)


def capsules(tensors: Tensors) -> tuple[Any, ...]:
    """DLPack capsules. A half-precision tensor goes as a float32 copy, which its capsule keeps alive."""
    return tuple([x if x is None else to_dlpack(x.float() if x.dtype in _HALVES else x) for x in tensors])


def call(kernel: str, groups: Sequence[Tensors], *options: Any) -> None:
    getattr(native.module().cpu, kernel)(*map(capsules, groups), *options, torch.get_num_threads())


def _float32_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.float32)


def staging(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Where a kernel writes `outputs`: in themselves, unless they are of half precision."""
    return [_float32_like(x) if x.dtype in _HALVES else x for x in outputs]


def deliver(staged: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for source, target in zip(staged, outputs, strict=True):
        if source is not target:
            target.copy_(source)


def gradient_buffers(inputs: Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
    return [
        _float32_like(x) if needed and x is not None else None
        for x, needed in zip(inputs, needs, strict=True)
    ]


def narrowed(grads: Tensors, dtype: torch.dtype) -> Tensors:
    return [x if x is None else x.to(dtype) for x in grads] if dtype in _HALVES else grads
