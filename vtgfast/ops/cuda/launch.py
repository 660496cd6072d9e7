"""Calls into the compiled kernels and into PyTorch's matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vtgfast.ops import native

Launcher = Callable[..., None]


def launcher(like: Tensor) -> Launcher:
    """`launch(name, *arguments)`, which starts a kernel on the current stream of the device of `like`."""
    kernels = native.module().cuda
    # The public `current_stream` builds a Python object, which takes longer than a launch.
    stream = torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0

    def launch(name: str, *arguments: Any) -> None:
        getattr(kernels, name)(stream, *[to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments])

    return launch


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def wide_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b`, of matrices or of batches of them, as float32."""
    multiply: Any = torch.mm if a.dim() == 2 else torch.bmm
    if a.dtype == torch.float32:
        return multiply(a, b, out=out)
    if not a.is_cuda:  # the kernels' tests; PyTorch has `out_dtype` only on a GPU
        return multiply(a.float(), b.float(), out=out)
    if out is None:
        return multiply(a, b, out_dtype=torch.float32)
    return multiply(a, b, out_dtype=torch.float32, out=out)
