"""The adapter's transformer layer: frames attend to the words, then to each other."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from vtgfast.models.mq.kernels import takes_cpu_kernel
from vtgfast.nn.layers import is_plain, is_plain_linear, is_plain_norm
from vtgfast.ops.temporal_layer import temporal_layer

# Not cuDNN's, which builds a plan for every new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# On longer videos attention is most of the work, and PyTorch's keeps it in cache better than the op's.
_MOST_FUSED_FRAMES = 512


def position_codes(mask: Tensor, width: int) -> Tensor:
    """Sines and cosines of each frame's place in its own video, [B, T, width]."""
    turns = 2 * math.pi * mask.cumsum(1) / (mask.sum(1, keepdim=True) + 1e-6)
    angles = (
        turns[:, :, None] * (torch.arange(0, width, 2, device=mask.device) * -math.log(1e4) / width).exp()
    )
    return torch.stack([angles.sin(), angles.cos()], 3).flatten(2)


class TemporalLayer(torch.nn.Module):
    def __init__(self, width: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.to_words, self.to_frames = _Attention(width, heads), _Attention(width, heads)
        self.expand, self.contract = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(width) for _ in range(3))
        for linear in (self.expand, self.contract):
            torch.nn.init.kaiming_normal_(linear.weight, mode="fan_out")
            torch.nn.init.zeros_(linear.bias)

    def forward(self, x: Tensor, places: Tensor, mask: Tensor, words: Tensor, word_mask: Tensor) -> Tensor:
        """What it gives in padding is finite, and otherwise arbitrary."""
        if (
            not takes_cpu_kernel("temporal_layer", x)
            or x.shape[1] > _MOST_FUSED_FRAMES
            or not self._is_plain()
        ):
            return self.forward_unfused(x, places, mask, words, word_mask)
        factors = None
        if self.training and self.drop_path:
            factors = torch.stack([F.dropout(x.new_ones(x.shape[0]), self.drop_path) for _ in self.norms], 1)
        layers = *self._linears(), *self.norms
        weights: list[Any] = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        heads = self.to_words.heads
        return temporal_layer(
            x, words, places, weights, heads=heads, factors=factors, mask=mask, word_mask=word_mask
        )

    def forward_unfused(
        self, x: Tensor, places: Tensor, mask: Tensor, words: Tensor, word_mask: Tensor
    ) -> Tensor:
        with sdpa_kernel(_KERNELS):
            x = self._add(0, x, self.to_words(x + places, words, words, word_mask))
            placed = x + places
            x = self._add(1, x, self.to_frames(placed, placed, x, mask))
        return self._add(2, x, self.contract(self.expand(x).relu()))

    def _linears(self) -> list[Any]:
        both = [(x.query, x.key, x.value, x.output) for x in (self.to_words, self.to_frames)]
        return [*both[0], *both[1], self.expand, self.contract]

    def _is_plain(self) -> bool:
        return (
            all(is_plain(attention, _Attention) for attention in (self.to_words, self.to_frames))
            and all(is_plain_linear(linear, True) for linear in self._linears())
            and all(is_plain_norm(norm) for norm in self.norms)
        )

    def _add(self, index: int, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.drop_path:
            branch = branch * F.dropout(branch.new_ones(x.shape[0], 1, 1), self.drop_path)
        return self.norms[index](x.float() + branch)


class _Attention(torch.nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        linears = [torch.nn.Linear(width, width) for _ in range(4)]
        self.query, self.key, self.value, self.output = linears
        for linear in linears:
            torch.nn.init.xavier_uniform_(linear.weight)
            torch.nn.init.zeros_(linear.bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor) -> Tensor:
        q, k, v = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for x in (self.query(query), self.key(key), self.value(value))
        )
        mixed = _attend(q, k, v, key_mask[:, None, None])
        return self.output(mixed.transpose(1, 2).flatten(2))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    if not (q.is_cpu and q.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(q, k, v, mask)
    # On a CPU, PyTorch's backward pass takes several times as long in bfloat16.
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask).to(q.dtype)
