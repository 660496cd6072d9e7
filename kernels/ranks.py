"""Scores as integers of the same order, which leaves room for "absent" below -inf."""

import triton
import triton.language as tl

from .blocks import Block

ABSENT = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def rank(score: Block) -> Block:
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with 0
    return bits ^ ((bits >> 31) & HIGHEST)


@triton.jit
def score_of(ranked: Block) -> Block:
    return (ranked ^ ((ranked >> 31) & HIGHEST)).to(tl.float32, bitcast=True)


@triton.jit
def first_best(ranks: Block, places: Block, best: Block, best_place: Block) -> tuple[Block, Block]:
    """The better of the best so far and the best of `ranks`; on ties, the smaller place."""
    top = tl.max(ranks)
    place = tl.min(tl.where(ranks == top, places, HIGHEST))
    wins = (top > best) | ((top == best) & (place < best_place))
    return tl.maximum(top, best), tl.where(wins, place, best_place)
