"""Precision and padding, as every reference treats them."""

import torch
from torch import Tensor
from torch.nn import functional as F


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that sums are taken in: float32, or float64 if it is that already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(widen(x), widen(weight), None if bias is None else widen(bias))


def real_positions(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mask over the first two axes of `x`; with none given, everything is real."""
    return x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    # A select, not a product: padding may hold NaN.
    return x if mask is None else torch.where(mask[..., None], x, 0)
