"""Hard NMS. 139 windows are a pyramid's on 75 frames."""

from collections.abc import Sequence

import torch
from torch import Tensor

import vtgfast
from benchmarks.gpu.cases import on_triton
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 64, "M": 139}, {"B": 8, "M": 1024}]
TINY = {"B": 3, "M": 40}
IOU = 0.75  # exact in every dtype


def build(draw: Draw, B: int, M: int) -> Workload:
    # Whole numbers, so that no rounding decides whether a window is suppressed.
    starts = draw.integers(0, 192, B, M)
    windows = torch.stack([starts, starts + draw.integers(1, 64, B, M)], 2).to(draw.dtype)
    inputs = [windows, draw.normal(B, M).sigmoid(), draw.mask(B, M)]
    rounds = 1
    while not torch.equal(_rival(rounds, *inputs)[1], _rival(rounds + 1, *inputs)[1]):
        rounds += 1

    def ours(windows: Tensor, scores: Tensor, mask: Tensor) -> Sequence[Tensor]:
        return vtgfast.temporal_nms(windows, scores, iou=IOU, mask=mask)

    return Workload(
        inputs=inputs,
        exact=lambda windows, scores, mask: vtgfast.reference.temporal_nms(
            windows, scores, iou=IOU, mask=mask
        ),
        ours=ours,
        rivals={"matrix": Form(lambda *inputs: _rival(rounds, *inputs))},
        own_forms=on_triton(draw, ours),
    )


def _rival(rounds: int, windows: Tensor, scores: Tensor, mask: Tensor) -> list[Tensor]:
    """Suppresses all windows at once until nothing changes. It is told how many `rounds` that takes."""
    starts, ends = windows.float().unbind(2)
    scores, lengths = scores.float(), ends - starts
    overlap = torch.minimum(ends[:, :, None], ends[:, None]) - torch.maximum(
        starts[:, :, None], starts[:, None]
    )
    close = overlap >= IOU * (lengths[:, :, None] + lengths[:, None] - overlap)
    places = torch.arange(scores.shape[1], device=scores.device)
    mine, theirs = scores[:, :, None], scores[:, None]
    yields_to = close & ((theirs > mine) | ((theirs == mine) & (places < places[:, None])))
    alive = mask
    for _ in range(rounds):
        alive = mask & ~(yields_to & alive[:, None]).any(2)
    final, order = torch.where(mask, scores * alive, -1).sort(dim=1, descending=True, stable=True)
    return [torch.where(final < 0, -1, order), final.clamp(min=0)]
