"""Stage r of every level runs in one round: one batched product, then one kernel."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vtgfast.ops.cuda.launch import launcher
from vtgfast.ops.cuda.wide import floats, wide_product
from vtgfast.ops.fused import Tensors

# What one launch's arguments hold: kMostLevels and kMostStages in csrc/cuda/ops.h.
_MOST_LEVELS, _MOST_STAGES = 16, 64
# From this many rows on, a weight's gradient is a product of its own, which can be split along the rows.
LONG_ROWS = 4096


class _Group(NamedTuple):
    """Levels that run together, deepest first."""

    levels: list[int]
    rounds: list[slice]  # each round's stages, which are numbered round by round
    parameters: list[int]  # where each stage's four tensors are among the inputs


@functools.lru_cache(maxsize=256)
def _plan(depths: tuple[int, ...], deepest: int) -> list[_Group]:
    """The levels that have positions, which are those of up to `deepest` stages."""
    groups: list[list[int]] = [[]]
    for level in sorted(range(len(depths)), key=lambda level: -depths[level]):
        if depths[level] > deepest:
            continue
        stages = sum(depths[other] for other in groups[-1]) + depths[level]
        if len(groups[-1]) == _MOST_LEVELS or stages > _MOST_STAGES:
            groups.append([])
        groups[-1].append(level)

    first_stage = [0, *itertools.accumulate(depths)]
    plan = []
    for levels in filter(None, groups):
        rounds, order = [], list[int]()
        for r in range(depths[levels[0]]):
            running = [first_stage[level] + r for level in levels if depths[level] > r]
            rounds.append(slice(len(order), len(order) + len(running)))
            order += running
        plan.append(_Group(levels, rounds, [2 + 4 * stage + part for stage in order for part in range(4)]))
    return plan


def _groups(x: Tensor, depths: Sequence[int]) -> list[_Group]:
    deepest = max(depths)
    while x.shape[1] < 2**deepest:  # by comparisons, since T may be symbolic
        deepest -= 1
    return _plan(tuple(depths), deepest)


def _shape(x: Tensor, lengths: Tensor | None, depths: Sequence[int], group: _Group) -> list[Any]:
    offsets = [0, *itertools.accumulate(x.shape[1] >> depth for depth in depths)]
    levels = [number for level in group.levels for number in (depths[level], offsets[level])]
    return [*x.shape, offsets[-1], lengths, len(group.levels), *levels]


def _workspace(x: Tensor, groups: list[_Group]) -> list[Tensor]:
    """For each group with stages: weights, vectors, then pairs, convolved and moments of each round."""
    batch, frames, width = x.shape
    tensors = []
    for group in groups:
        if group.rounds:
            stages = group.rounds[-1].stop
            tensors += [x.new_empty((stages, width, 2 * width)), x.new_empty((stages, 3, width))]
        for r, running in enumerate(group.rounds):
            levels, rows = running.stop - running.start, batch * (frames // 2 ** (r + 1))
            pairs = x.new_empty((levels, rows, 2 * width) if r else (rows, 2 * width))
            tensors += [pairs, floats(x, levels, rows, width), floats(x, levels, rows, 2)]
    return tensors


def _take(workspace: list[Any], group: _Group) -> tuple[Any, ...]:
    """Remove the group's tensors from the front. `pairs` ends with None, for the round after the last."""
    count = 2 + 3 * len(group.rounds) if group.rounds else 0
    mine, workspace[:count] = workspace[:count] or [None, None], []
    return mine[0], mine[1], [*mine[2::3], None], mine[3::3], mine[4::3]


def allocate(inputs: Any, training: bool, depths: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    x = inputs[0]
    batch, frames, width = x.shape
    positions = sum(frames // 2**depth for depth in depths)
    outputs = [x.new_empty((batch, positions, width)), x.new_empty((batch, positions), dtype=torch.bool)]
    return outputs, _workspace(x, _groups(x, depths)) if training else []


def forward(inputs: Any, outputs: list[Tensor], saved: list[Tensor], depths: Sequence[int]) -> None:
    x, lengths = inputs[:2]
    groups = _groups(x, depths)
    workspace = list(saved) or _workspace(x, groups)
    launch = launcher(x)
    for group in groups:
        weights, vectors, pairs, convolved, moments = _take(workspace, group)
        shape = _shape(x, lengths, depths, group)
        parameters = [inputs[i] for i in group.parameters]
        launch("conv_pyramid_prepare", *shape, *parameters, x, weights, vectors, pairs[0], *outputs)
        for r, running in enumerate(group.rounds):
            operand = pairs[r] if r else pairs[0].expand(running.stop, -1, -1)
            wide_product(operand, weights[running].mT, convolved[r])
            read = convolved[r], vectors[running], moments[r]
            launch("conv_pyramid_forward", *shape, r, *read, pairs[r + 1], *outputs)


def backward(
    inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool], depths: Sequence[int]
) -> Tensors:
    x, lengths = inputs[:2]
    width = x.shape[2]
    found: list[Any] = [None] * len(inputs)
    workspace = list(saved)
    launch = launcher(x)
    for group in _groups(x, depths):
        weights, vectors, pairs, convolved, moments = _take(workspace, group)
        shape = _shape(x, lengths, depths, group)
        d_weights: Any = None
        d_vectors: Any = None
        if group.rounds:
            d_weights, d_vectors = floats(x, *weights.shape), torch.zeros_like(vectors, dtype=torch.float32)

        d_pairs = None
        for r, running in reversed(list(enumerate(group.rounds))):
            levels, rows, _ = convolved[r].shape
            d_convolved = x.new_empty((rows, levels, width))
            read = convolved[r], vectors[running], moments[r], d_pairs, grads[0]
            launch("conv_pyramid_backward", *shape, r, *read, d_convolved, d_vectors[running])
            if r:
                d_pairs = torch.bmm(d_convolved.transpose(0, 1), weights[running])
                _weight_gradients(d_convolved.permute(1, 2, 0), pairs[r], d_weights[running])
            else:
                # Every level reads x, so one product sums their gradients.
                joined = d_convolved.view(rows, -1)
                d_pairs = torch.mm(joined, weights[running].view(-1, 2 * width)) if needs[0] else None
                wide_product(joined.t(), pairs[0], d_weights[running].view(-1, 2 * width))

        d_x = torch.empty_like(x) if needs[0] else None
        for i in group.parameters:
            found[i] = torch.empty_like(inputs[i])
        d_parameters = [found[i] for i in group.parameters]
        launch("conv_pyramid_finish", *shape, *d_parameters, x, grads[0], d_weights, d_vectors, d_pairs, d_x)
        found[0] = d_x if found[0] is None else found[0].add_(d_x)
    return found


def _weight_gradients(d_convolved: Tensor, pairs: Tensor, out: Tensor) -> None:
    levels, rows, _ = pairs.shape
    if levels > 1 and rows < LONG_ROWS:
        wide_product(d_convolved, pairs, out)
        return
    for level in range(levels):
        wide_product(d_convolved[level], pairs[level], out[level])
