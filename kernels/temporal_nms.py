"""Suppression, one program a sample: each round rescores the remaining windows and finds the next best."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import blocks
from .blocks import Block, Pointer
from .launch import Kernel, floats
from .ranks import ABSENT, HIGHEST, first_best, rank

_BLOCK = 64


@triton.jit
def _standing(score: Block, eligible: Block) -> Block:
    # NaN comes first, as in torch.sort.
    return tl.where(eligible, tl.where(score == score, rank(score), HIGHEST), ABSENT)


@Kernel
def temporal_nms_rescore(
    windows: Pointer,
    scores: Pointer,
    mask: Pointer,
    current: Pointer,
    remaining: Pointer,
    order: Pointer,
    final: Pointer,
    threshold: tl.float32,
    sigma: tl.float32,
    M: tl.int32,
    METHOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    origin = blocks.program() * M
    lanes = tl.arange(0, BLOCK)
    best, taken, count = tl.full((), ABSENT, tl.int32), M * 0, M * 0
    for offset in range(0, M, BLOCK):
        places = offset + lanes
        real = blocks.real_rows(mask, origin + places, places < M)
        score = tl.load(scores + origin + places, real, other=0.0).to(tl.float32)
        tl.store(current + origin + places, score, places < M)
        tl.store(remaining + origin + places, real, places < M)
        best, taken = first_best(_standing(score, real), places, best, taken)
        count += tl.sum(real.to(tl.int32))

    for _ in range(1, count):
        tl.debug_barrier()
        start = tl.load(windows + 2 * (origin + taken)).to(tl.float32)
        end = tl.load(windows + 2 * (origin + taken) + 1).to(tl.float32)
        best, following = tl.full((), ABSENT, tl.int32), M * 0
        for offset in range(0, M, BLOCK):
            places = offset + lanes
            left = (tl.load(remaining + origin + places, places < M, other=0) != 0) & (places != taken)
            starts = tl.load(windows + 2 * (origin + places), places < M, other=0.0).to(tl.float32)
            ends = tl.load(windows + 2 * (origin + places) + 1, places < M, other=0.0).to(tl.float32)
            overlap = tl.maximum(tl.minimum(ends, end) - tl.maximum(starts, start), 0.0)
            union = (ends - starts) + (end - start) - overlap
            ratio = tl.where(union > 0, tl.div_rn(overlap, union), 0.0)
            score = tl.load(current + origin + places, places < M, other=0.0)
            if METHOD == "hard":
                score = tl.where(ratio >= threshold, 0.0, score)
            elif METHOD == "linear":
                score *= 1 - ratio
            else:
                score *= tl.exp(-(ratio * ratio) / sigma)
            best, following = first_best(_standing(score, left), places, best, following)
            tl.store(current + origin + places, score, left)
            tl.store(remaining + origin + places, left, places < M)
        taken = following

    # A window's place in the result is the number of windows ahead of it.
    tl.debug_barrier()
    for offset in range(0, M, BLOCK):
        places = offset + lanes
        real = blocks.real_rows(mask, origin + places, places < M)
        score = tl.load(current + origin + places, real, other=0.0)
        own = _standing(score, real)[:, None]
        ahead = tl.zeros((BLOCK,), tl.int32)
        for other_offset in range(0, M, BLOCK):
            others = other_offset + lanes
            rival = blocks.real_rows(mask, origin + others, others < M)
            theirs = _standing(tl.load(current + origin + others, rival, other=0.0), rival)[None, :]
            beats = (theirs > own) | ((theirs == own) & (others[None, :] < places[:, None]))
            ahead += tl.sum(beats.to(tl.int32), 1)
        tl.store(order + origin + ahead, tl.where(real, places, -1), places < M)
        tl.store(final + origin + ahead, score, places < M)


def allocate(
    inputs: Any, training: bool, iou: float, method: str, sigma: float
) -> tuple[list[Tensor], list[Tensor]]:
    scores = inputs[1]
    return [torch.empty_like(scores, dtype=torch.int64), floats(scores, *scores.shape)], []


def forward(
    inputs: Any, outputs: list[Tensor], saved: list[Tensor], iou: float, method: str, sigma: float
) -> None:
    B, M = inputs[1].shape
    current, remaining = floats(inputs[1], B, M), inputs[1].new_empty(B, M, dtype=torch.bool)
    temporal_nms_rescore(B, *inputs, current, remaining, *outputs, iou, sigma, M, method, _BLOCK, num_warps=2)
