"""From the heads' outputs to ranked windows, and to a saliency for each frame."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch
from vtgfast.models.consensus import consensus
from vtgfast.models.interface import Moments
from vtgfast.models.mq.options import MQConfig
from vtgfast.models.mq.points import Points
from vtgfast.ops.temporal_nms import temporal_nms


def rank_windows(
    scores: Tensor,
    distances: Tensor,
    points: Points,
    batch: Batch,
    count: int,
    nms_iou: float,
    options: MQConfig,
) -> Moments:
    """The `count` best windows, in frames. `scores` [B, M] are negative in padding."""
    before, after = (distances * points.strides[:, None]).unbind(2)
    windows = torch.stack([points.times - before, points.times + after], 2)
    best, order = _best(scores, options.candidates)
    windows = _fit(windows.take_along_dim(order[:, :, None], 1), batch, options.unit)

    if options.consensus:
        votes = (options.consensus * best.clamp(min=1e-30).log()).masked_fill(best < 0, -torch.inf)
        # The candidates may all overlap, so the likeliest single frames stand by, at 0, to fill the count.
        spare, frames = _best(scores[:, : points.sizes[0]], 2 * count)
        spans = torch.cat([windows, _fit(torch.stack([frames, frames + 1], 2).float(), batch, 0)], 1)
        empty = (torch.cat([best, spare], 1) < 0) | (spans[:, :, 1] <= spans[:, :, 0])
        shares = F.pad(votes.softmax(1), (0, spare.shape[1])).masked_fill(empty, -1)
        return Moments(*consensus(spans, shares, best.shape[1], count, nms_iou), votes.logsumexp(1))

    ranking = temporal_nms(windows, best, iou=nms_iou, method=options.nms, mask=best >= 0)
    missing = count - best.shape[1]  # a negative pad cuts
    order, scores = F.pad(ranking.order, (0, missing), value=-1), F.pad(ranking.scores, (0, missing))
    ranked = windows.take_along_dim(order.clamp(min=0)[:, :, None], 1)
    # The scores are absolute, so all crops count alike.
    return Moments(ranked, scores.masked_fill(order < 0, -1), scores.new_zeros(len(scores)))


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, order = scores.sort(dim=1, descending=True, stable=True)
    return values[:, :count], order[:, :count]


def _fit(windows: Tensor, batch: Batch, unit: float) -> Tensor:
    """Clamp to the video, and round to `unit` seconds any window that ends before the video does."""
    if batch.clock is None:
        lengths = batch.frame_mask.sum(1)
        rate, offset, end = torch.ones_like(lengths), torch.zeros_like(lengths), lengths
    else:
        rate, offset, end = batch.clock.unbind(1)
    rate, offset, end = rate[:, None, None], offset[:, None, None], end[:, None, None]
    clamped = windows.maximum(-offset).minimum(end)
    if not unit:
        return clamped
    rounded = ((clamped + offset) / rate / unit).round() * unit * rate - offset
    return torch.where(windows[:, :, 1:] >= end, clamped, rounded)


def frame_scores(scores: Tensor, points: Points, mask: Tensor) -> Tensor:
    """The highest score of any level, each stretched over its own video's frames, [B, T]."""
    lengths, time = mask.sum(1, keepdim=True), torch.arange(mask.shape[1], device=mask.device)
    best, *coarser = scores.split(points.sizes, 1)
    for level, row in enumerate(coarser, 1):
        if row.shape[1]:
            # A video too short for the level reads its padding, which is negative.
            size = (lengths // 2**level).clamp(min=1)
            best = best.maximum(row.gather(1, (time // (lengths // size)).minimum(size - 1)))
    return best
