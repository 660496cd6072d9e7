from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import checks
from vtgfast.ops.conv_pyramid import conv_pyramid
from vtgfast.reference.results import Pyramid


class ConvPyramid(torch.nn.Module):
    """`conv_pyramid` with its weights: one level for each of `strides`, which are powers of two."""

    def __init__(self, width: int, strides: Sequence[int] = (1, 2, 4, 8)) -> None:
        super().__init__()
        checks.at_least_one("width", width)
        self.strides = tuple(checks.count("strides", stride) for stride in strides)
        if not self.strides or any(stride.bit_count() != 1 for stride in self.strides):
            raise ValueError(f"strides must be one or more powers of two, not {self.strides}")
        self.levels: Any = torch.nn.ModuleList(
            torch.nn.ModuleList(_Stage(width) for _ in range(stride.bit_length() - 1))
            for stride in self.strides
        )

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Pyramid:
        return conv_pyramid(x, self._levels(), lengths=lengths)

    def _levels(self) -> list[list[tuple[Tensor, ...]]]:
        return [[stage.weights() for stage in level] for level in self.levels]


class _Stage(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = torch.nn.Conv1d(width, width, 2, stride=2)
        self.norm = torch.nn.LayerNorm(width)

    def weights(self) -> tuple[Any, ...]:
        conv, norm = self.conv, self.norm
        return conv.weight, conv.bias, norm.weight, norm.bias
