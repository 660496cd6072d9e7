import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import linear, widen, zero_padding


def conv_head(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    levels: Tensor,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    linked = (levels[1:] == levels[:-1])[:, None]

    def convolve(points: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        points = zero_padding(points, mask)
        before = F.pad(torch.where(linked, points[:, :-1], 0), (0, 0, 1, 0))[:, : x.shape[1]]
        after = F.pad(torch.where(linked, points[:, 1:], 0), (0, 0, 0, 1))[:, : x.shape[1]]
        return linear(torch.stack([before, points, after], 3).flatten(2), weight.flatten(1), bias)

    hidden = convolve(widen(x), hidden_weight, hidden_bias).relu()
    return zero_padding(convolve(hidden, output_weight, output_bias), mask).to(x.dtype)
