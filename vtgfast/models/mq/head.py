import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.models.mq.kernels import takes_cpu_kernel
from vtgfast.models.mq.points import Points
from vtgfast.nn.layers import is_plain_conv
from vtgfast.ops.conv_head import conv_head


class Head(torch.nn.Module):
    """Two convolutions of kernel 3 over all levels at once, neither reading padding or another level."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = torch.nn.Conv1d(width, width, 3, padding=1)
        self.output = torch.nn.Conv1d(width, outputs, 3, padding=1)

    def forward(self, features: Tensor, mask: Tensor, points: Points) -> Tensor:
        """`features` [B, M, D] must be zero in padding."""
        hidden, output = self.hidden, self.output
        if not (takes_cpu_kernel("conv_head", features) and _is_plain(hidden) and _is_plain(output)):
            return self.forward_unfused(features, mask, points)
        assert hidden.bias is not None
        assert output.bias is not None
        return conv_head(
            features, hidden.weight, hidden.bias, output.weight, output.bias, points.levels, mask=mask
        )

    def forward_unfused(self, features: Tensor, mask: Tensor, points: Points) -> Tensor:
        hidden = _convolve(features, self.hidden, points).relu() * mask[:, :, None]
        return _convolve(hidden, self.output, points)


def _is_plain(conv: torch.nn.Conv1d) -> bool:
    return is_plain_conv(conv, kernel=3, stride=1, padding=1)


def _convolve(x: Tensor, conv: torch.nn.Conv1d, points: Points) -> Tensor:
    """One matrix product for the three taps, which then move to their neighbours in the same level."""
    if not _is_plain(conv):
        return torch.cat([conv(level.mT).mT for level in x.split(points.sizes, 1) if level.shape[1]], 1)
    levels, around = points.levels[:, None], F.pad(points.levels, (1, 1), value=-1)[:, None]
    left, centre, right = F.linear(x, conv.weight.permute(2, 0, 1).flatten(0, 1)).chunk(3, 2)
    moved = left.roll(1, 1) * (around[:-2] == levels) + right.roll(-1, 1) * (around[2:] == levels)
    assert conv.bias is not None
    return centre + moved + conv.bias
