from collections.abc import Sequence

import torch
from torch import Tensor

import vtgfast
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 32, "T": 240}, {"B": 32, "T": 7200}]
TINY = {"B": 3, "T": 300}


def build(draw: Draw, B: int, T: int) -> Workload:
    start, end = draw.normal(B, T), draw.normal(B, T)

    def judged(outputs: Sequence[Tensor]) -> list[Tensor]:
        """Scores bit for bit. The rival may break a tie another way, so a pair is judged by its sum."""
        first, last, score = outputs
        first, last = first.clamp(0, T - 1)[:, None], last.clamp(0, T - 1)[:, None]
        total = start.gather(1, first).float() + end.gather(1, last).float()
        return [score.float().view(torch.int32), total.view(torch.int32), first < last]

    return Workload(
        inputs=[start, end, draw.mask(B, T)],
        exact=lambda start, end, mask: vtgfast.reference.span_argmax(start, end, mask=mask),
        ours=lambda start, end, mask: vtgfast.span_argmax(start, end, mask=mask),
        rivals={"cummax": Form(_rival)},
        judged=judged,
    )


def _rival(start: Tensor, end: Tensor, mask: Tensor) -> list[Tensor]:
    best, where = torch.where(mask, start, -torch.inf)[:, :-1].cummax(1)
    score, before_last = (best.float() + torch.where(mask, end, -torch.inf)[:, 1:]).max(1)
    return [where.gather(1, before_last[:, None])[:, 0], before_last + 1, score]
