"""What `span_argmax` and `span_topk` share."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import real_positions, widen
from vtgfast.reference.results import Spans


def with_spare_frame(start: Tensor, end: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """The scores and which frames are real, with one more frame of padding, so that no reduction is empty."""
    parts = widen(start.detach()), widen(end.detach()), real_positions(start, mask)
    return tuple(F.pad(part, (0, 1)) for part in parts)


def pair_scores(start: Tensor, end: Tensor) -> Tensor:
    """`start + end`, in which opposite infinities give -inf."""
    total = start + end
    return total.masked_fill(total.isnan(), -torch.inf)


def has_nan(start: Tensor, end: Tensor, real: Tensor) -> Tensor:
    return ((start.isnan() | end.isnan()) & real).any(1)


def spans_or_missing(first: Tensor, last: Tensor, score: Tensor, found: Tensor, broken: Tensor) -> Spans:
    """Where no pair was found: -1, -1, -inf. Where a real frame holds NaN: -1, -1, NaN."""
    keep = found & ~broken
    score = score.masked_fill(~found, -torch.inf).masked_fill(broken, torch.nan)
    return Spans(torch.where(keep, first, -1), torch.where(keep, last, -1), score)


def first_true(flags: Tensor) -> Tensor:
    return flags.byte().argmax(1, keepdim=True)
