"""The shuffled copy of a batch: each video with its moments somewhere else."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch


class Move(NamedTuple):
    """Both [B, T]."""

    source: Tensor  # the frame that each frame of the copy shows
    destination: Tensor  # where each frame of a moment went


def covered(batch: Batch) -> Tensor:
    """Which frames one of the query's windows touches, [B, T]."""
    windows = _labels(batch)
    time = torch.arange(batch.frame_mask.shape[1], device=windows.device)
    return ((time >= windows[:, :, :1].floor()) & (time < windows[:, :, 1:])).any(1)


def insert(inside: Tensor, mask: Tensor, draws: Tensor) -> Move:
    """Cut out each run of `inside` frames, and put it into one of the gaps between the other frames.

    A run of one frame stays where it is. `draws` are uniform in [0, 1); the nth run takes column n - 1.
    """
    time = torch.arange(inside.shape[1], device=inside.device)
    after_one, before_one = F.pad(inside[:, :-1], (1, 0)), F.pad(inside[:, 1:], (0, 1))
    run = ((inside & ~after_one).cumsum(1) - 1).clamp(min=0)
    others_before = (~inside).cumsum(1) - (~inside).long()
    others = mask.sum(1, keepdim=True) - inside.sum(1, keepdim=True)
    moves = inside & (after_one | before_one) & (others > 0)
    gap = torch.where(moves, _choose(draws.gather(1, run), others + 1), others_before)
    # Gap g lies just before the gth other frame, and a stable sort keeps each run whole and in order.
    source = (2 * gap + ~inside).argsort(dim=1, stable=True)
    destination = torch.empty_like(source).scatter_(1, source, time.expand_as(source))
    return Move(torch.where(mask, source, time), destination)


def rotate(inside: Tensor, mask: Tensor, draws: Tensor) -> Move:
    """Start the video at a frame that splits no run of `inside` frames, and carry on round its end.

    A moment keeps its neighbours, so no new cut gives it away. Only the first column of `draws` is read.
    """
    time, lengths = (
        torch.arange(inside.shape[1], device=inside.device),
        mask.sum(1, keepdim=True).clamp(min=1),
    )
    starts_so_far = (mask & ~(inside & F.pad(inside[:, :-1], (1, 0)))).cumsum(1)
    start = (starts_so_far <= _choose(draws[:, :1], starts_so_far[:, -1:])).sum(1, keepdim=True)
    return Move(*(torch.where(mask, (time + shift) % lengths, time) for shift in (start, -start)))


def moved(batch: Batch, move: Move) -> Batch:
    """The copy, whose labels have followed their frames. Its `source` only names the frames."""
    labels = _labels(batch)
    first = labels[:, :, 0].long()
    labels = labels + (move.destination.gather(1, first) - first)[:, :, None]
    return dataclasses.replace(
        batch,
        source=move.source + frame_numbers(batch)[:, :1],
        moments=labels[:, 0],
        windows=labels[:, 1:],
        saliency=None if batch.saliency is None else batch.saliency.gather(1, move.source),
        salient=None if batch.salient is None else batch.salient.gather(1, move.source),
    )


def frame_numbers(batch: Batch) -> Tensor:
    """The `source` that moves nothing."""
    return torch.arange(batch.frame_mask.numel(), device=batch.frame_mask.device).view_as(batch.frame_mask)


def _labels(batch: Batch) -> Tensor:
    """The drawn moment and then all the windows, [B, 1 + W, 2]."""
    moments, windows = batch.labels()
    return torch.cat([moments[:, None], windows], 1)


def _choose(draws: Tensor, count: Tensor) -> Tensor:
    # The product can round up to `count`.
    return (draws * count).long().minimum(count - 1)
