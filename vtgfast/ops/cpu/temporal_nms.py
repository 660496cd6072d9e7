from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cpu.dlpack import call
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool, iou: float, method: str) -> tuple[list[Tensor], list[Tensor]]:
    scores = inputs[1]
    return [scores.new_empty(scores.shape, dtype=dtype) for dtype in (torch.int64, torch.float32)], []


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], iou: float, method: str) -> None:
    call("temporal_nms", (inputs, outputs), iou, method == "linear")
