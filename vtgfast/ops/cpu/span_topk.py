from typing import Any

from torch import Tensor

from vtgfast.ops.cpu.dlpack import call
from vtgfast.ops.cpu.span_argmax import empty_spans
from vtgfast.ops.fused import Tensors


def allocate(
    inputs: Any, training: bool, max_length: int | None, strict: bool, k: int, nms_iou: float | None
) -> tuple[list[Tensor], list[Tensor]]:
    return empty_spans(inputs[0], inputs[0].shape[0], k), []


def forward(inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], *options: Any) -> None:
    call("span_topk", (inputs, outputs), *options)
