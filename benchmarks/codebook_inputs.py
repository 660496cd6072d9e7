"""The inputs of the two assignments' benchmarks."""

import torch
from torch import Tensor

from benchmarks.lengths import as_mask, charades_lengths

# B, T (None for Charades' lengths), D and K
SHAPES = {
    "paper": (64, 75, 256, 1024),
    "charades": (32, None, 256, 1024),
    "single": (1, 75, 256, 1024),
    "tenfold-T": (16, 750, 256, 1024),
    "tenfold-K": (16, 75, 256, 10240),
}


def inputs_of(shape: str, dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None, int]:
    """z, codebook, weight and bias; the mask; and the number of real frames."""
    B, T, D, K = SHAPES[shape]
    real = as_mask(charades_lengths(B)[0] if T is None else torch.full((B,), T))
    leaves = (
        torch.randn(*real.shape, D, dtype=dtype),
        torch.randn(K, D),
        torch.randn(D, D) / D**0.5,
        torch.randn(D) / D**0.5,
    )
    return [x.requires_grad_() for x in leaves], None if T else real, int(real.sum())


def describe(shape: str) -> str:
    B, T, _, K = SHAPES[shape]
    return f"B {B}, {f'T {T}' if T else 'Charades'}, K {K}"
