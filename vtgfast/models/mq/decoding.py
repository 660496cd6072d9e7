"""From the heads' outputs to ranked windows, and to a saliency for each frame."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch
from vtgfast.models.consensus import consensus, take_rows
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
    windows = _fit(take_rows(windows, order), batch, options.unit)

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
    ranked = take_rows(windows, order.clamp(min=0))
    # The scores are absolute, so all crops count alike.
    return Moments(ranked, scores.masked_fill(order < 0, -1), scores.new_zeros(scores.shape[0]))


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # An export must not depend on whether there are `count` points.
    padded = F.pad(scores, (0, count), value=-1) if torch.compiler.is_exporting() else scores
    values, order = padded.sort(dim=1, descending=True, stable=True)
    return values[:, :count], order[:, :count].clamp(max=scores.shape[1] - 1)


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
    best = scores[:, : points.sizes[0]]
    for level, start in enumerate(itertools.accumulate(points.sizes[:-1]), 1):
        size = (lengths // 2**level).clamp(min=1)
        places = start + (time // (lengths // size)).minimum(size - 1)
        row = scores.gather(1, places.clamp(max=scores.shape[1] - 1))
        best = torch.where(lengths >= 2**level, best.maximum(row), best)
    return best
