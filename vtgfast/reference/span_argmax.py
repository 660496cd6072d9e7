import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.results import Spans
from vtgfast.reference.spans import first_true, has_nan, pair_scores, spans_or_missing, with_spare_frame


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
    start, end, real = with_spare_frame(start, end, mask)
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
