import torch
from torch import Tensor

_LEVELS = 2**16


class Dropout(torch.nn.Dropout):
    """On a CPU, takes four channels from each random number, where PyTorch's spends one on each."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return super().forward(x)
        draws = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 3) // 4,)).view(torch.int16)
        kept = draws[: x.numel()].view(x.shape) >= dropped - _LEVELS // 2
        return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
