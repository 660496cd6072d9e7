import sys
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from benchmarks.contest import as_call, compiled, half_full_or_more
from benchmarks.memory import added_megabytes

SHAPES = {
    "paper": (32, 128, 15, 512, False),
    "long": (32, 240, 25, 512, False),
    "charades": (32, 40, 10, 512, True),
    "narrow": (32, 40, 10, 128, True),
    "single": (1, 30, 7, 512, False),
}


def all_pairs(frame_terms, word_terms, p):
    return (torch.tanh(frame_terms[:, :, None] + word_terms[:, None]) * p).sum(-1)


def all_pairs_by_product(frame_terms, word_terms, p):
    return (frame_terms[:, :, None] + word_terms[:, None]).tanh_() @ p


def word_by_word(frame_terms, word_terms, p):
    return torch.stack([(frame_terms + word[:, None]).tanh_() @ p for word in word_terms.unbind(1)], -1)


def plain_gate(score, frames, words, w_v, w_q, b, p, w_g, b_g, frame_mask, word_mask):
    scores = score(F.linear(frames, w_v), F.linear(words, w_q, b), p)
    if word_mask is not None:
        scores = scores.masked_fill(~word_mask[:, None], -torch.inf)
    # As in the kernel, w_g meets the words and not the frames.
    gated = frames * torch.sigmoid(scores.softmax(-1) @ F.linear(words, w_g, b_g))
    return gated if frame_mask is None else gated * frame_mask[..., None]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_word_gate(contest, shape, backward):
    B, T, N, D, ragged = SHAPES[shape]
    w_v, w_q, w_g = (torch.randn(D, D) / D**0.5 for _ in range(3))
    b, p, b_g = (torch.randn(D) / D**0.5 for _ in range(3))
    leaves = [
        x.requires_grad_() for x in (torch.randn(B, T, D), torch.randn(B, N, D), w_v, w_q, b, p, w_g, b_g)
    ]
    frame_mask, word_mask = (half_full_or_more(B, T), half_full_or_more(B, N)) if ragged else (None, None)
    upstream = torch.randn(B, T, D) if backward else None

    def rival(gate, score):
        return as_call(partial(gate, score, *leaves, frame_mask, word_mask), leaves, upstream)

    ours = partial(vtgfast.word_gate, *leaves, frame_mask=frame_mask, word_mask=word_mask)
    rivals = {
        "all pairs": rival(plain_gate, all_pairs_by_product),
        "loop over words": rival(plain_gate, word_by_word),
        "all pairs, compiled": rival(compiled(plain_gate), all_pairs),
    }
    frames, words = (int(frame_mask.sum()), int(word_mask.sum())) if ragged else (B * T, B * N)
    name = f"word_gate B {B}, T {T}, N {N}, D {D}{', ragged' * ragged}{', with backward' * backward}"
    operations = 2 * D * D * (frames + 2 * words) * (3 if backward else 1)
    contest(name, as_call(ours, leaves, upstream), rivals, operations)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_word_gate_memory(note):
    added = added_megabytes("word_gate")
    note(f"word_gate B 32, T 240, N 25, D 512, with backward: adds {added:.0f} MB; [B, T, N, D] is 393 MB")
    assert 0 < added < 150
