"""BiLSTM over ragged rows from padded cuDNN calls, with no packing and no wait for the GPU.

Both directions run as the two halves of one one-way LSTM with block-diagonal weights. That is twice the
arithmetic in half the steps, and the steps are what takes the time.

An extra input channel is 1 in the padding. Its weights shut the input and output gates there and open the
forget gate, so the cell crosses the padding unchanged: forwards it keeps the last real frame's value, and
backwards it is still zero on reaching that frame. The sigmoids saturate to exactly 0 and 1.

An initial c crosses the padding in the same way. An initial h cannot, so it comes in as more input channels,
at each direction's first real frame, with the recurrent weights as theirs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.ops import ranges
from vtgfast.ops.cudnn.padded_lstm import is_traced, padded_lstm

_SATURATING = 1e4  # beyond any bias, and within float16
_HALF_WIDTH = 64  # PyTorch asks for cuDNN's persistent kernel only for one-way inputs of multiples of 128


def bilstm(
    x: Tensor,
    lengths: Tensor | None,
    weights: Sequence[Tensor],
    hidden_size: int,
    num_layers: int,
    dropout: float,
    training: bool,
    hx: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """`output, h_n, c_n` for x [B, T, D], not empty; `weights` is uncast, in `torch.nn.LSTM`'s order."""
    counts = _on_device(lengths, x)

    def layers(x: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, initial = tensors[: 8 * num_layers], tensors[8 * num_layers :]
        padding = (torch.arange(x.shape[1], device=x.device)[:, None] >= counts)[..., None]
        last = (counts - 1).clamp(0, x.shape[1] - 1)[None, :, None].expand(1, -1, hidden_size)
        x = x.transpose(0, 1).masked_fill(padding, 0)
        h_n, c_n = [], []
        for i in range(num_layers):
            x, cells = _layer(
                F.dropout(x, dropout, training) if i else x,
                padding,
                weights[8 * i : 8 * i + 8],
                [state[2 * i : 2 * i + 2] for state in initial],
            )
            x = x.masked_fill(padding, 0)  # for the gradient that arrives there, which may be NaN
            h_n += [x[..., :hidden_size].gather(0, last), x[:1, :, hidden_size:]]
            c_n.append(cells)
        empty, (h_0, c_0) = padding[:1], initial or (0, 0)
        states = torch.where(empty, h_0, torch.cat(h_n)), torch.where(empty, c_0, torch.cat(c_n))
        return x.transpose(0, 1).contiguous(), *states

    with torch.autocast(x.device.type, enabled=False):
        inputs = [x, *weights, *hx]
        results: Any = layers(*inputs) if is_traced(x) else ranges.around("bilstm", layers, inputs)
    return tuple(results)


def _on_device(lengths: Tensor | None, x: Tensor) -> Tensor:
    if lengths is None:
        return torch.full(x.shape[:1], x.shape[1], device=x.device)
    if lengths.device == x.device or is_traced(x):
        return lengths.to(x.device)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("lengths must be on the GPU while a CUDA graph is captured")
    # The clone is not pinned, so the copy has read it by the time it returns.
    return lengths.clone().to(x.device, non_blocking=True)


def _layer(
    x: Tensor, padding: Tensor, weights: Sequence[Tensor], initial: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Output [T, B, 2H] and c_n, for x [T, B, D] with zero padding and both directions' weights."""
    c_0 = x.new_zeros(1, x.shape[1], 2 * weights[1].shape[1])
    if initial:
        x, weights = _with_initial_h(x, padding, weights, initial[0])
        c_0 = torch.cat(initial[1].chunk(2), 2)
    extra = _HALF_WIDTH - x.shape[2] % _HALF_WIDTH
    x = torch.cat([x, padding.to(x.dtype).expand(-1, -1, extra)], 2)
    switch = weights[0].new_zeros(4, weights[1].shape[1], extra)  # gates i, f, g, o
    switch[:, :, 0].fill_(-_SATURATING)
    switch[1, :, 0].fill_(_SATURATING)
    ahead, back = (
        [torch.cat([weights[i], switch.flatten(0, 1)], 1), *weights[i + 1 : i + 4]] for i in (0, 4)
    )

    joined = []
    for a, b in zip(ahead, back, strict=True):
        if a.dim() == 2:
            a, b = F.pad(a, (0, a.shape[1])), F.pad(b, (b.shape[1], 0))
        joined.append(torch.stack([a.unflatten(0, (4, -1)), b.unflatten(0, (4, -1))], 1).flatten(0, 2))
    output, cells = padded_lstm(torch.cat([x, x.flip(0)], 2), joined, c_0)
    first, second = output.chunk(2, 2)
    return torch.cat([first, second.flip(0)], 2), torch.cat(cells.chunk(2, 2))


def _with_initial_h(
    x: Tensor, padding: Tensor, weights: Sequence[Tensor], h_0: Tensor
) -> tuple[Tensor, list[Tensor]]:
    beyond = F.pad(padding, (0, 0, 0, 0, 1, 1), value=True)
    first, last = ~padding & beyond[:-2], ~padding & beyond[2:]
    x = torch.cat([x, torch.where(first, h_0[0], 0), torch.where(last, h_0[1], 0)], 2)
    widened, hidden = list(weights), h_0.shape[2]
    widened[0] = torch.cat([weights[0], F.pad(weights[1], (0, hidden))], 1)
    widened[4] = torch.cat([weights[4], F.pad(weights[5], (hidden, 0))], 1)
    return x, widened
