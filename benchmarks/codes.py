"""The inputs of the two assignments' benchmarks."""

import torch
from torch import Tensor

from benchmarks.contest import half_full_or_more

# B, T, D, K, and whether the lengths differ
SHAPES = {
    "paper": (64, 75, 256, 1024, False),
    "charades": (16, 40, 256, 1024, True),
    "narrow": (32, 40, 128, 256, True),
    "single": (1, 75, 256, 1024, False),
}


def inputs_of(shape: str) -> tuple[list[Tensor], Tensor | None, int]:
    """z, codebook, weight and bias; the mask; and the number of real frames."""
    B, T, D, K, ragged = SHAPES[shape]
    leaves = torch.randn(B, T, D), torch.randn(K, D), torch.randn(D, D) / D**0.5, torch.randn(D) / D**0.5
    mask = half_full_or_more(B, T) if ragged else None
    return [x.requires_grad_() for x in leaves], mask, B * T if mask is None else int(mask.sum())


def describe(shape: str, backward: bool) -> str:
    B, T, D, K, ragged = SHAPES[shape]
    return f"B {B}, T {T}, D {D}, K {K}{', ragged' * ragged}{', with backward' * backward}"
