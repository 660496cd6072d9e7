import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import vtgfast
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 64, "T": 75, "D": 256}, {"B": 8, "T": 7200, "D": 256}]
TINY = {"B": 2, "T": 75, "D": 64}
DEPTHS = (0, 1, 2, 3)  # strides 1, 2, 4, 8

Stage = Sequence[Tensor]


def build(draw: Draw, B: int, T: int, D: int) -> Workload:
    parameters = []
    for _ in range(sum(DEPTHS)):
        # A bias of five deviations keeps rounding from flipping a ReLU, which would swamp gradient errors.
        norm = [0.4 + draw.normal(D, scale=0.01), 2 * draw.normal(D).sign()]
        parameters += [draw.weight(D, D, 2), draw.normal(D, scale=0.1), *norm]
    # The shortest video in which each output position is real.
    needed = torch.cat([torch.arange(1, (T >> n) + 1, device=draw.device) << n for n in DEPTHS])
    return Workload(
        inputs=[draw.normal(B, T, D), draw.lengths(B, T), *parameters],
        exact=lambda x, n, *p: vtgfast.reference.conv_pyramid(x, _levels(p), lengths=n)[:2],
        ours=lambda x, n, *p: vtgfast.conv_pyramid(x, _levels(p), lengths=n)[:2],
        rivals={
            "product": Form(functools.partial(_rival, _product, needed)),
            "cudnn": Form(functools.partial(_rival, _cudnn, needed)),
            "joined": Form(functools.partial(_joined, needed)),
        },
    )


def _levels(parameters: Sequence[Tensor]) -> list[list[Stage]]:
    stages = [parameters[i : i + 4] for i in range(0, len(parameters), 4)]
    return [stages[sum(DEPTHS[:i]) : sum(DEPTHS[: i + 1])] for i in range(len(DEPTHS))]


def _product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    batch, frames, width = x.shape
    pairs = (x[:, :-1] if frames % 2 else x).reshape(batch * (frames // 2), 2 * width)
    return F.linear(pairs, weight.mT.flatten(1), bias).view(batch, frames // 2, -1)


def _cudnn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # As a channels-last image, so that nothing is transposed in memory.
    image = x[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None], bias, stride=(1, 2)).permute(0, 2, 3, 1).squeeze(1)


def _activate(x: Tensor, stage: Stage) -> Tensor:
    return F.layer_norm(x, x.shape[2:], stage[2], stage[3]).relu()


def _descend(convolve: Callable[..., Tensor], x: Tensor, stages: Sequence[Stage]) -> Tensor:
    for stage in stages:
        x = _activate(convolve(x, stage[0], stage[1]), stage)
    return x


def _join(levels: list[Tensor], needed: Tensor, lengths: Tensor) -> list[Tensor]:
    mask = needed <= lengths[:, None]
    return [torch.cat(levels, 1) * mask[..., None], mask]


def _rival(
    convolve: Callable[..., Tensor], needed: Tensor, x: Tensor, lengths: Tensor, *parameters: Tensor
) -> list[Tensor]:
    deeper = [_descend(convolve, x, stages) for stages in _levels(parameters)[1:]]
    return _join([x.relu(), *deeper], needed, lengths)


def _joined(needed: Tensor, x: Tensor, lengths: Tensor, *parameters: Tensor) -> list[Tensor]:
    """Every level's first stage reads x, so they share one product."""
    levels = _levels(parameters)[1:]
    weight, bias = torch.cat([level[0][0] for level in levels]), torch.cat([level[0][1] for level in levels])
    firsts = _product(x, weight, bias).chunk(len(levels), 2)
    deeper = [_descend(_product, _activate(firsts[i], level[0]), level[1:]) for i, level in enumerate(levels)]
    return _join([x.relu(), *deeper], needed, lengths)
