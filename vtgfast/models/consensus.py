"""Answers with the windows that the likely spans agree on.

The likeliest single span is often one of several near-ties, and the next ones are slivers of it. The window
with the highest expected IoU is a steadier answer (minimum Bayes risk decoding).
"""

import torch
from torch import Tensor


def consensus(
    spans: Tensor, probabilities: Tensor, voters: int, count: int, nms_iou: float
) -> tuple[Tensor, Tensor]:
    """Pick `count` windows, each with the highest expected IoU over the voters that no earlier one overlaps.

    The first `voters` spans vote. The rest stand by, with their own probability, for when those run out.
    Shapes: spans [B, M, 2] and probabilities [B, M], negative where a place is empty; the results likewise.
    """
    overlaps = _iou(spans[:, :, None], spans[:, None])
    picks, scores = [], []
    for _ in range(count):
        expected = (overlaps[:, :voters, :voters] * probabilities[:, None, :voters].clamp(min=0)).sum(2)
        merit = torch.cat([expected, probabilities[:, voters:]], 1)
        score, pick = merit.masked_fill(probabilities < 0, -1).max(1, keepdim=True)
        suppressed = take_rows(overlaps, pick)[:, 0] >= nms_iou
        probabilities = probabilities.masked_fill(suppressed, -1)
        picks.append(pick)
        scores.append(score)
    return take_rows(spans, torch.cat(picks, 1)), torch.cat(scores, 1)


def take_rows(x: Tensor, order: Tensor) -> Tensor:
    """Rows `order` [B, k] of x [B, M, C]. `take_along_dim` would fix an export's sizes."""
    return x.gather(1, order[:, :, None].expand(-1, -1, x.shape[2]))


def _iou(a: Tensor, b: Tensor) -> Tensor:
    overlap = torch.minimum(a[..., 1], b[..., 1]) - torch.maximum(a[..., 0], b[..., 0])
    hull = torch.maximum(a[..., 1], b[..., 1]) - torch.minimum(a[..., 0], b[..., 0])
    return torch.where(overlap > 0, overlap / hull, 0.0)
