from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import call
from vtgfast.ops.fused import Tensors


def allocate(
    inputs: Any, training: bool, iou: float, method: str, sigma: float
) -> tuple[list[Tensor], list[Tensor]]:
    order = inputs[1].new_empty(*inputs[1].shape, dtype=torch.int64)
    return [order, torch.empty_like(order, dtype=torch.float32)], []


def forward(
    inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], iou: float, method: str, sigma: float
) -> None:
    call("temporal_nms", (inputs, outputs), iou, method, sigma)
