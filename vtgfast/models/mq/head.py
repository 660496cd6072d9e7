import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.models.mq.kernels import takes_cpu_kernel
from vtgfast.models.mq.points import Points
from vtgfast.ops.conv_head import conv_head


class Head(torch.nn.Module):
    """Two convolutions of kernel 3 over all levels at once, neither reading padding or another level."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = torch.nn.Conv1d(width, width, 3, padding=1)
        self.output = torch.nn.Conv1d(width, outputs, 3, padding=1)

    def forward(self, features: Tensor, mask: Tensor, points: Points) -> Tensor:
        """`features` [B, M, D] must be zero in padding."""
        if not takes_cpu_kernel("conv_head", features):
            return self.forward_unfused(features, mask, points)
        hidden, output = self.hidden, self.output
        assert hidden.bias is not None
        assert output.bias is not None
        return conv_head(
            features, hidden.weight, hidden.bias, output.weight, output.bias, points.levels, mask=mask
        )

    def forward_unfused(self, features: Tensor, mask: Tensor, points: Points) -> Tensor:
        linked = (points.levels.diff() == 0)[:, None]
        hidden = _convolve(features, self.hidden, linked).relu() * mask[:, :, None]
        return _convolve(hidden, self.output, linked)


def _convolve(x: Tensor, conv: torch.nn.Conv1d, linked: Tensor) -> Tensor:
    """One matrix product for the three taps, which then move to the `linked` neighbours."""
    left, centre, right = F.linear(x, conv.weight.permute(2, 0, 1).flatten(0, 1)).chunk(3, 2)
    moved = F.pad(left[:, :-1] * linked, (0, 0, 1, 0)) + F.pad(right[:, 1:] * linked, (0, 0, 0, 1))
    assert conv.bias is not None
    return centre + moved + conv.bias
