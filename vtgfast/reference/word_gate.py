import torch
from torch import Tensor

from vtgfast.reference.common import linear, real_positions, widen, zero_padding


def word_gate(
    frames: Tensor,
    words: Tensor,
    w_v: Tensor,
    w_q: Tensor,
    b: Tensor,
    p: Tensor,
    w_g: Tensor,
    b_g: Tensor | None = None,
    *,
    frame_mask: Tensor | None = None,
    word_mask: Tensor | None = None,
) -> Tensor:
    """Gate each frame, channel by channel, with the words that it attends to."""
    video = widen(zero_padding(frames, frame_mask))
    text = widen(zero_padding(words, word_mask))
    hidden = torch.tanh(linear(video, w_v)[:, :, None] + linear(text, w_q, b)[:, None])  # [B, T, N, A]
    scores = hidden @ widen(p)

    # A query with no real word attends to its padding, which is zero by now.
    real = real_positions(words, word_mask)
    ignored = ~real & real.any(1, keepdim=True)
    context = scores.masked_fill(ignored[:, None], -torch.inf).softmax(-1) @ text

    gated = video * torch.sigmoid(linear(context, w_g, b_g))
    return zero_padding(gated, frame_mask).to(frames.dtype)
