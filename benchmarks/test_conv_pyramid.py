from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from benchmarks.contest import as_call, compiled, half_full_or_more
from tests.support.ops.conv_pyramid import OP, levels_of

DEPTHS = (0, 1, 2, 3)
SHAPES = {
    "paper": (64, 75, 256, False),
    "charades": (16, 40, 256, True),
    "narrow": (32, 40, 128, True),
    "single": (1, 75, 256, False),
}


def by_conv1d(x, weight, bias):
    return F.conv1d(x.mT, weight, bias, stride=2).mT


def by_product(x, weight, bias):
    pairs = x[:, : x.shape[1] // 2 * 2].reshape(len(x), -1, 2 * x.shape[2])
    return F.linear(pairs, weight.mT.flatten(1), bias)


def plain_pyramid(convolve, x, levels, lengths):
    features = []
    for stages in levels:
        level = x if stages else x.relu()
        for weight, bias, gain, shift in stages:
            level = F.layer_norm(convolve(level, weight, bias), gain.shape, gain, shift).relu_()
        features.append(level)
    if lengths is None:
        return torch.cat(features, 1)
    sizes = ((level.shape[1], 2 ** len(stages)) for level, stages in zip(features, levels, strict=True))
    mask = torch.cat([torch.arange(size) < lengths[:, None] // stride for size, stride in sizes], 1)
    return torch.cat(features, 1) * mask[..., None]


def fused_pyramid(x, levels, lengths):
    return vtgfast.conv_pyramid(x, levels, lengths=lengths).features


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_conv_pyramid(contest, shape, backward):
    B, T, D, ragged = SHAPES[shape]
    # The tests' inputs keep clear of the ReLU's kink, where two right answers have different gradients.
    given = OP.case(B=B, T=T, D=D, depths=DEPTHS, lengths=False).inputs
    tensors = {name: x.clone().requires_grad_() for name, x in given.items()}
    lengths = half_full_or_more(B, T).sum(1) if ragged else None
    upstream = torch.randn(B, sum(T >> depth for depth in DEPTHS), D) if backward else None

    def call(pyramid, *first):
        bound = partial(pyramid, *first, tensors["x"], levels_of(tensors, DEPTHS), lengths)
        return as_call(bound, list(tensors.values()), upstream)

    rivals = {
        "conv1d": call(plain_pyramid, by_conv1d),
        "linear on pairs": call(plain_pyramid, by_product),
        "conv1d, compiled": call(compiled(plain_pyramid), by_conv1d),
        "linear on pairs, compiled": call(compiled(plain_pyramid), by_product),
    }
    real = lengths.tolist() if ragged else [T] * B
    rows = sum((length >> depth) * (2**depth - 1) for length in real for depth in DEPTHS)
    name = f"conv_pyramid B {B}, T {T}, D {D}{', ragged' * ragged}{', with backward' * backward}"
    contest(name, call(fused_pyramid), rivals, 4 * D * D * rows * (3 if backward else 1))
