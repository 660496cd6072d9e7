"""When the model's layers go to an op, and when to PyTorch's modules."""

import torch
from torch import Tensor

from vtgfast.ops import backends


def takes_cpu_kernel(op: str, x: Tensor) -> bool:
    """The modules are faster than an op's reference, and under autocast than its float32 products."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_exporting():  # an exported program may run on any device, and at any length
        return False
    return backends.is_fused(op, x.device, x.dtype, backends.requested())
