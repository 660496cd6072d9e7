import torch
from torch import Tensor

from vtgfast.ops.noise import random_bytes

_LEVELS = 2**16


class Dropout(torch.nn.Dropout):
    """On a CPU, takes four channels from each random number, where PyTorch's spends one on each."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped < _LEVELS):
            return super().forward(x)
        draws = random_bytes(2 * x.numel(), x.device).view(torch.int16)
        # Compared as floats, since PyTorch is slow both to write booleans and to convert them.
        kept = draws.view(x.shape).float().ge_(dropped - _LEVELS // 2)
        return x * kept.to(x.dtype).mul_(_LEVELS / (_LEVELS - dropped))
