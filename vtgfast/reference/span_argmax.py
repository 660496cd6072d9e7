import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import real_positions, widen
from vtgfast.reference.results import Spans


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


def _max_ahead(values: Tensor, shortest: int, longest: int | None) -> Tensor:
    """At s, the largest of values[s + shortest], ..., values[s + longest]."""
    ahead = F.pad(values[:, shortest:], (0, shortest), value=-torch.inf)
    if longest is None or longest >= values.shape[1] - 1:
        return ahead.flip(1).cummax(1).values.flip(1)
    if longest < shortest:
        return torch.full_like(values, -torch.inf)
    width = longest - shortest + 1
    return F.pad(ahead, (0, width - 1), value=-torch.inf).unfold(1, width, 1).amax(-1)


def span_argmax(
    start: Tensor,
    end: Tensor,
    *,
    mask: Tensor | None = None,
    max_length: int | None = None,
    strict: bool = True,
) -> Spans:
    """The pair of real frames with the largest `start[s] + end[e]`; ties go to the smallest s, then e."""
    # One more frame, of padding, so that no reduction is empty.
    real = F.pad(real_positions(start, mask), (0, 1))
    start, end = F.pad(widen(start.detach()), (0, 1)), F.pad(widen(end.detach()), (0, 1))
    shortest = int(strict)

    # Rounding keeps order, so each start's best sum is the one with its largest end.
    can_start = real & (_max_ahead(real.float(), shortest, max_length) > 0)
    best_end = _max_ahead(end.masked_fill(~real, -torch.inf), shortest, max_length)
    by_start = pair_scores(start, best_end).masked_fill(~can_start, -torch.inf)
    score = by_start.amax(1, keepdim=True)
    first = first_true(can_start & (by_start == score))

    # A smaller end may round to the same sum, so compare sums.
    length = torch.arange(start.shape[1], device=start.device) - first
    can_end = real & (length >= shortest)
    if max_length is not None:
        can_end = can_end & (length <= max_length)
    by_end = pair_scores(start.gather(1, first), end)
    last = first_true(can_end & (by_end == score))
    score = by_end.gather(1, last)
    return spans_or_missing(first[:, 0], last[:, 0], score[:, 0], can_start.any(1), has_nan(start, end, real))
