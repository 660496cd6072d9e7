"""Float32 buffers and products, whatever the dtype of the inputs."""

from typing import Any

import torch
from torch import Tensor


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
