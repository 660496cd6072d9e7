"""What both span ops share: a pair's score, the ends that a start may have, and the results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import blocks
from .blocks import Block, Pointer, Pointers
from .launch import floats, require_below


@triton.jit
def pair_score(start: Block, end: Block) -> Block:
    total = start + end
    return tl.where(total == total, total, float("-inf"))


@triton.jit
def load_scores(scores: Pointer, mask: Pointer, times: Block, T: Block) -> tuple[Block, Block]:
    inside = (times >= 0) & (times < T)
    return tl.load(scores + times, inside, other=0.0).to(tl.float32), blocks.real_rows(mask, times, inside)


@triton.jit
def store_span(
    outputs: Pointers,
    place: Block,
    start: Pointer,
    end: Pointer,
    first: Block,
    last: Block,
    found: Block,
    broken: Block,
) -> None:
    found = found & ~broken
    opening = tl.load(start + first, found, other=0.0).to(tl.float32)
    score = pair_score(opening, tl.load(end + last, found, other=0.0).to(tl.float32))
    tl.store(outputs[0] + place, tl.where(found, first, -1))
    tl.store(outputs[1] + place, tl.where(found, last, -1))
    tl.store(outputs[2] + place, tl.where(found, score, tl.where(broken, float("nan"), float("-inf"))))


def allocate_spans(start: Tensor, *shape: int) -> tuple[list[Tensor], list[Tensor]]:
    first, last = start.new_empty(shape, dtype=torch.int64), start.new_empty(shape, dtype=torch.int64)
    return [first, last, floats(start, *shape)], []


def window(frames: int, max_length: int | None, strict: bool) -> tuple[int, int]:
    """The least e - s, and how many values of it are allowed."""
    require_below("start", frames, "frames", 30)
    longest = frames if max_length is None else min(max_length, frames)
    return int(strict), longest - int(strict) + 1
