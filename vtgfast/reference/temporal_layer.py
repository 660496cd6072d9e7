from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import real_positions, widen, zero_padding


def temporal_layer(
    x: Tensor,
    words: Tensor,
    places: Tensor,
    weights: Sequence[Tensor],
    *,
    heads: int,
    factors: Tensor | None = None,
    mask: Tensor | None = None,
    word_mask: Tensor | None = None,
) -> Tensor:
    pairs = [(widen(weight), widen(bias)) for weight, bias in zip(weights[::2], weights[1::2], strict=True)]
    for key in (1, 5):  # a key's bias cancels in the softmax, and would get rounding error as its gradient
        pairs[key] = pairs[key][0], 0 * pairs[key][1]

    def attend(first: int, query: Tensor, key: Tensor, value: Tensor, real: Tensor) -> Tensor:
        q, k, v = (
            F.linear(source, *pairs[first + i]).unflatten(2, (heads, -1)).transpose(1, 2)
            for i, source in enumerate((query, key, value))
        )
        padding = ~real[:, None, None]
        logits = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(padding, torch.finfo(q.dtype).min)
        mixed = logits.softmax(3).masked_fill(padding, 0) @ v
        return F.linear(mixed.transpose(1, 2).flatten(2), *pairs[first + 3])

    def add(block: int, state: Tensor, branch: Tensor) -> Tensor:
        branch = branch if factors is None else branch * factors[:, block, None, None]
        return F.layer_norm(state + branch, state.shape[2:], *pairs[10 + block])

    state, places = widen(zero_padding(x, mask)), widen(zero_padding(places, mask))
    words = widen(zero_padding(words, word_mask))
    state = add(0, state, attend(0, state + places, words, words, real_positions(words, word_mask)))
    state = add(1, state, attend(4, state + places, state + places, state, real_positions(x, mask)))
    state = add(2, state, F.linear(F.linear(state, *pairs[8]).relu(), *pairs[9]))
    return zero_padding(state, mask).to(x.dtype)
