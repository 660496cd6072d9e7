import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vtgfast
from benchmarks.gpu.workload import Draw, Form, Workload
from benchmarks.plain import all_pairs, all_pairs_by_product

SHAPES = [
    {"B": 32, "T": 128, "N": 15, "D": 512},
    {"B": 32, "T": 240, "N": 25, "D": 512},
    {"B": 8, "T": 7200, "N": 25, "D": 512},
]
TINY = {"B": 2, "T": 70, "N": 7, "D": 64}


def build(draw: Draw, B: int, T: int, N: int, D: int) -> Workload:
    features = [draw.normal(B, T, D), draw.normal(B, N, D)]
    attention = [draw.weight(D, D), draw.weight(D, D), draw.normal(D, scale=0.1), draw.weight(1, D)[0]]
    gate = [draw.weight(D, D), draw.normal(D, scale=0.1)]
    return Workload(
        inputs=[*features, draw.mask(B, T), draw.mask(B, N), *attention, *gate],
        exact=_exact,
        ours=_ours,
        rivals={
            "product": Form(functools.partial(_rival, all_pairs_by_product)),
            "recompute": Form(functools.partial(_rival, _scores_recomputed), eager=False),
        },
    )


def _ours(frames: Tensor, words: Tensor, frame_mask: Tensor, word_mask: Tensor, *w: Tensor) -> list[Tensor]:
    return [vtgfast.word_gate(frames, words, *w, frame_mask=frame_mask, word_mask=word_mask)]


def _exact(frames: Tensor, words: Tensor, frame_mask: Tensor, word_mask: Tensor, *w: Tensor) -> list[Tensor]:
    # A sample at a time, to bound the float64 temporaries.
    samples = zip(*(x.split(1) for x in (frames, words, frame_mask, word_mask)), strict=True)
    gated = [vtgfast.reference.word_gate(v, q, *w, frame_mask=m, word_mask=n) for v, q, m, n in samples]
    return [torch.cat(gated)]


def _scores_recomputed(video: Tensor, text: Tensor, p: Tensor) -> Tensor:
    """Lets the compiler fuse both passes without storing [B, T, N, D]."""
    return checkpoint(all_pairs, video, text, p, use_reentrant=False)


def _rival(score: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    frames, words, frame_mask, word_mask, w_v, w_q, b, p, w_g, b_g = inputs
    scores = score(F.linear(frames, w_v), F.linear(words, w_q, b), p)
    attention = torch.where(word_mask[:, None], scores, -torch.inf).softmax(-1)
    # The attention sums to 1, so the bias can go with the words too.
    gate = torch.sigmoid(attention @ F.linear(words, w_g, b_g))
    return [frames * gate * frame_mask[..., None]]
