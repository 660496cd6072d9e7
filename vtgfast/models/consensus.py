"""Answers with the window that the likely spans agree on.

The likeliest single span is often one of several near-ties. The one with the highest expected IoU is a
steadier answer (minimum Bayes risk decoding).
"""

import torch
from torch import Tensor


def lead_with_consensus(
    windows: Tensor, scores: Tensor, voters: Tensor, probabilities: Tensor, nms_iou: float
) -> tuple[Tensor, Tensor]:
    """Put first the voter with the highest expected IoU, as its score, and drop the windows that repeat it.

    Shapes: windows [B, k, 2] and voters [B, V, 2]; their scores and probabilities are negative where a
    place is empty. The results have k + 1 places, the empty ones last.
    """
    expected = (_iou(voters[:, :, None], voters[:, None]) * probabilities.clamp(min=0)[:, None]).sum(2)
    score, index = expected.masked_fill(probabilities < 0, -1).max(1, keepdim=True)
    winner = voters.take_along_dim(index[:, :, None], 1)
    scores = scores.masked_fill(_iou(winner, windows) >= nms_iou, -1)
    scores, order = torch.cat([score, scores], 1).sort(dim=1, descending=True, stable=True)
    return torch.cat([winner, windows], 1).take_along_dim(order[:, :, None], 1), scores


def _iou(a: Tensor, b: Tensor) -> Tensor:
    overlap = torch.minimum(a[..., 1], b[..., 1]) - torch.maximum(a[..., 0], b[..., 0])
    hull = torch.maximum(a[..., 1], b[..., 1]) - torch.minimum(a[..., 0], b[..., 0])
    return torch.where(overlap > 0, overlap / hull, 0.0)
