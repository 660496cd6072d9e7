from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import linear, real_positions, widen, zero_padding

WEIGHTS_PER_LAYER = 8


def bilstm(
    x: Tensor,
    weights: Sequence[Tensor],
    *,
    lengths: Tensor | None = None,
    dropout: float = 0.0,
    training: bool = False,
    source: Tensor | None = None,
    hx: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`output, h_n, c_n` of a bidirectional LSTM over the first `lengths[b]` frames of each row.

    `weights` is in `torch.nn.LSTM`'s order: for each layer and direction, w_ih, w_hh, b_ih, b_hh.
    With `source` [B, T], frame t of row b is `x.flatten(0, 1)[source[b, t]]`.
    `hx` is the initial h and c, each [2 layers, B, H].
    """
    if source is not None:
        x = gather_frames(x, source)
    mask = None
    if lengths is not None:
        mask = torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None]
    last_h, last_c = [], []
    for first in range(0, len(weights), WEIGHTS_PER_LAYER):
        if first:
            x = F.dropout(x, dropout, training)
        ahead, back = (
            _one_way(
                x, mask, weights[at : at + 4], [state[at // 4] for state in hx or ()], reverse=at > first
            )
            for at in (first, first + 4)
        )
        x = torch.cat([ahead[0], back[0]], -1).to(x.dtype)
        last_h += [ahead[1], back[1]]
        last_c += [ahead[2], back[2]]
    return x, torch.stack(last_h).to(x.dtype), torch.stack(last_c).to(x.dtype)


def gather_frames(x: Tensor, source: Tensor) -> Tensor:
    """The frames that `source` [B, T] names, counting through all of `x`, as [B, T, ...]."""
    return x.flatten(0, 1).index_select(0, source.flatten()).view(*source.shape, *x.shape[2:])


def _one_way(
    x: Tensor, mask: Tensor | None, weights: Sequence[Tensor], initial: Sequence[Tensor], *, reverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    w_ih, w_hh, b_ih, b_hh = weights
    projected = linear(zero_padding(x, mask), w_ih, widen(b_ih) + widen(b_hh))  # [B, T, 4H]
    w_hh = widen(w_hh)
    steps = list(zip(projected.unbind(1), real_positions(x, mask)[..., None].unbind(1), strict=True))

    # Zeros that depend on every input, so that each has a gradient even with no frames.
    nothing = (projected[:, :0] @ w_hh).sum(1)
    h, c = [nothing + state for state in initial] or (nothing, nothing)
    states = []
    for gates, real in reversed(steps) if reverse else steps:
        i, f, g, o = (gates + F.linear(h, w_hh)).chunk(4, -1)
        # Padding leaves the state alone, so the reverse pass starts at each row's own last frame.
        c = torch.where(real, f.sigmoid() * c + i.sigmoid() * g.tanh(), c)
        h = torch.where(real, o.sigmoid() * c.tanh(), h)
        states.append(h)
    output = torch.stack(states[::-1] if reverse else states, 1) if states else nothing[:, None][:, :0]
    return zero_padding(output, mask), h, c
