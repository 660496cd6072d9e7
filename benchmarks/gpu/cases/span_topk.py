"""Ten spans after suppression, as prediction asks for them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

import vtgfast
from benchmarks.gpu.cases import on_triton
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 32, "T": 240}, {"B": 4, "T": 2048}]
TINY = {"B": 3, "T": 140}
COUNT, IOU = 10, 0.5


def build(draw: Draw, B: int, T: int) -> Workload:
    def ours(start: Tensor, end: Tensor, mask: Tensor) -> Sequence[Tensor]:
        return vtgfast.span_topk(start, end, COUNT, mask=mask, nms_iou=IOU)

    def exact(start: Tensor, end: Tensor, mask: Tensor) -> Sequence[Tensor]:
        # The specification sums in float32, which decides the ties.
        return vtgfast.reference.span_topk(start.float(), end.float(), COUNT, mask=mask, nms_iou=IOU)

    return Workload(
        inputs=[draw.normal(B, T), draw.normal(B, T), draw.mask(B, T)],
        exact=exact,
        ours=ours,
        rivals={"matrix": Form(functools.partial(_rival, torch.arange(T, device=draw.device)))},
        own_forms=on_triton(draw, ours),
    )


def _rival(times: Tensor, start: Tensor, end: Tensor, mask: Tensor) -> list[Tensor]:
    """Greedy suppression on the matrix of all pairs."""
    s, e = times[:, None], times[None, :]
    allowed = mask[:, :, None] & mask[:, None] & (s < e)
    scores = torch.where(allowed, start.float()[:, :, None] + end.float()[:, None], -torch.inf)
    picks = []
    for _ in range(COUNT):
        score, place = scores.flatten(1).max(1)
        first, last = place // len(times), place % len(times)
        picks.append((first, last, score))
        first, last = first[:, None, None], last[:, None, None]
        overlap = torch.minimum(e, last) - torch.maximum(s, first) + 1
        scores = scores.masked_fill(overlap >= IOU * (e - s + last - first + 2 - overlap), -torch.inf)
    return [torch.stack(field, 1) for field in zip(*picks, strict=True)]
