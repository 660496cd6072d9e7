"""Random bits in bulk, for dropout masks."""

import torch
from torch import Tensor


def random_bytes(count: int, device: torch.device) -> Tensor:
    """uint8 [count], eight from each number of PyTorch's generator."""
    words = torch.randint(-(2**63), 2**63 - 1, ((count + 7) // 8,), device=device)
    return words.view(torch.uint8)[:count]
