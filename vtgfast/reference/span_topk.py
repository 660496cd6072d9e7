import torch
from torch import Tensor

from vtgfast.reference.results import Spans
from vtgfast.reference.spans import first_true, has_nan, pair_scores, spans_or_missing, with_spare_frame


def span_topk(
    start: Tensor,
    end: Tensor,
    k: int,
    *,
    mask: Tensor | None = None,
    max_length: int | None = None,
    strict: bool = True,
    nms_iou: float | None = None,
) -> Spans:
    """Take the best remaining pair k times, each time dropping the pairs that overlap it too much."""
    start, end, real = with_spare_frame(start, end, mask)
    frames = start.shape[1]
    pair = torch.arange(frames * frames, device=start.device)
    s, e = pair // frames, pair % frames

    scores = pair_scores(start[:, :, None], end[:, None]).flatten(1)
    remaining = (real[:, :, None] & real[:, None]).flatten(1) & (e - s >= int(strict))
    if max_length is not None:
        remaining = remaining & (e - s <= max_length)

    picks, found = [pair.new_zeros(start.shape[0], 0)], [real[:, :0]]
    for _ in range(k):
        best = scores.masked_fill(~remaining, -torch.inf).amax(1, keepdim=True)
        pick = first_true(remaining & (scores == best))
        picks.append(pick)
        found.append(remaining.any(1, keepdim=True))
        remaining = remaining & (pair != pick)
        if nms_iou is not None:
            overlap = (torch.minimum(e, e[pick]) - torch.maximum(s, s[pick]) + 1).clamp(min=0)
            union = (e - s + 1) + (e[pick] - s[pick] + 1) - overlap
            remaining = remaining & (overlap.float() / union.float() < nms_iou)

    chosen = torch.cat(picks, 1)
    broken = has_nan(start, end, real)[:, None]
    return spans_or_missing(s[chosen], e[chosen], scores.gather(1, chosen), torch.cat(found, 1), broken)
