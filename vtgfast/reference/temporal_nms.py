import torch
from torch import Tensor

from vtgfast.reference.common import real_positions, widen
from vtgfast.reference.results import Ranking


def temporal_nms(
    windows: Tensor,
    scores: Tensor,
    *,
    iou: float = 0.7,
    method: str = "hard",
    sigma: float = 0.5,
    mask: Tensor | None = None,
) -> Ranking:
    """Take the best remaining window, rescore the others, repeat; then sort by final score."""
    real = real_positions(scores, mask)
    starts, ends = widen(windows.detach()).unbind(-1)
    scores = widen(scores.detach())
    places = torch.arange(scores.shape[1], device=scores.device)

    remaining = real
    for _ in range(scores.shape[1]):
        best = _rank(scores, remaining)[:, :1]
        remaining = remaining & (places != best)
        start, end = starts.gather(1, best), ends.gather(1, best)
        overlap = (torch.minimum(ends, end) - torch.maximum(starts, start)).clamp(min=0)
        union = (ends - starts) + (end - start) - overlap
        ratio = torch.where(union > 0, overlap / union, 0).to(scores.dtype)
        if method == "hard":
            rescored = scores.masked_fill(ratio >= iou, 0)
        else:
            rescored = scores * (1 - ratio if method == "linear" else (-ratio.square() / sigma).exp())
        scores = torch.where(remaining, rescored, scores)

    order = _rank(scores, real)
    kept = real.gather(1, order)
    return Ranking(torch.where(kept, order, -1), torch.where(kept, scores.gather(1, order), 0))


def _rank(scores: Tensor, eligible: Tensor) -> Tensor:
    """Places by falling score, the earlier first on ties, with those not eligible last."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    return order.gather(1, (~eligible).gather(1, order).byte().argsort(dim=1, stable=True))
