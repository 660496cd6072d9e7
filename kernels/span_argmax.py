"""The best span in O(T), one program a sample.

Rounding keeps order, so a start's best sum is with the largest end in its window. With time cut into
segments as long as a window, every window is the tail of one segment and the head of the next: a running
maximum backwards gives all the tails, and one forwards all the heads.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import blocks
from .blocks import Block, Pointer, Pointers
from .launch import INTERPRETED, Kernel
from .ranks import ABSENT, HIGHEST, first_best, rank, score_of
from .spans import allocate_spans, load_scores, pair_score, store_span, window

_BLOCK = 64 if INTERPRETED else 2048  # the interpreter scans element by element


@triton.jit
def _larger(a: Block, b: Block) -> Block:
    return tl.maximum(a, b)


@triton.jit
def _running_best(ranks: Block, segments: Block, carry: Block) -> tuple[Block, Block]:
    """Running maxima that restart with each segment: a later segment outranks anything in an earlier one."""
    keys = (segments.to(tl.int64) << 32) + (ranks.to(tl.int64) - ABSENT)
    running = tl.maximum(tl.associative_scan(keys, 0, _larger), carry)
    return ((running & 0xFFFFFFFF) + ABSENT).to(tl.int32), tl.maximum(tl.max(keys), carry)


@Kernel
def span_argmax_scan(
    start: Pointer,
    end: Pointer,
    mask: Pointer,
    outputs: Pointers,
    T: tl.int32,
    shortest: tl.int32,
    width: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """A start s may end anywhere in [s + shortest, s + shortest + width)."""
    sample = blocks.program()
    start += sample * T
    end += sample * T
    if mask is not None:
        mask += sample * T
    lanes = tl.arange(0, BLOCK)
    segment = tl.maximum(width, 1)
    best, first = tl.full((), ABSENT, tl.int32), tl.full((), HIGHEST, tl.int32)
    nans = tl.zeros((BLOCK,), tl.int1)

    # Times run from -shortest, so that every end is looked at for NaN.
    for sweep in range(tl.where(width + shortest < T, 2, 1)):
        carry = tl.zeros((), tl.int64)
        for offset in range(0, T + shortest, BLOCK):
            times = tl.where(sweep == 0, T - 1 - offset - lanes, offset + lanes)
            edge = times + sweep * (segment - 1)
            opening, can_start = load_scores(start, mask, times, T)
            closing, can_end = load_scores(end, mask, edge + shortest, T)
            nans |= (can_start & (opening != opening)) | (can_end & (closing != closing))
            order = tl.maximum(edge, 0) // segment
            ranks = tl.where(can_end & (edge >= 0) & (width > 0), rank(closing), ABSENT)
            reach, carry = _running_best(ranks, tl.where(sweep == 0, T - order, order), carry)
            sums = tl.where(can_start & (reach != ABSENT), rank(pair_score(opening, score_of(reach))), ABSENT)
            best, first = first_best(sums, times, best, first)

    # A smaller end may round to the same sum, so compare sums.
    found = best != ABSENT
    chosen = tl.load(start + first, found, other=0.0).to(tl.float32)
    last = tl.full((), HIGHEST, tl.int32)
    cursor = tl.where(found, first + shortest, T)
    while (cursor < T) & (last == HIGHEST):
        candidate, real = load_scores(end, mask, cursor + lanes, T)
        last = tl.min(tl.where(real & (rank(pair_score(chosen, candidate)) == best), cursor + lanes, HIGHEST))
        cursor += BLOCK
    store_span(outputs, sample, start, end, first, last, found, blocks.any_of(nans))


def allocate(inputs: Any, training: bool, *options: Any) -> tuple[list[Tensor], list[Tensor]]:
    return allocate_spans(inputs[0], inputs[0].shape[0])


def forward(
    inputs: Any, outputs: list[Tensor], saved: list[Tensor], max_length: int | None, strict: bool
) -> None:
    B, T = inputs[0].shape
    span_argmax_scan(B, *inputs, tuple(outputs), T, *window(T, max_length, strict), _BLOCK, num_warps=16)
