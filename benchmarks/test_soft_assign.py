"""At temperature 1, a few codes hold a random frame's weight. At 2 sqrt(D), all of them count."""

import sys
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from benchmarks.codes import SHAPES, describe, inputs_of
from benchmarks.contest import as_call, compiled
from benchmarks.memory import added_megabytes


def by_softmax(frames, codes, temperature):
    logits = torch.addmm(codes.square().sum(1) / -temperature, frames, codes.T, alpha=2 / temperature)
    return logits.softmax(1) @ codes


def by_attention(frames, codes, temperature):
    offsets, keys = codes.square().sum(1)[None] / -temperature, codes[None, None]
    return F.scaled_dot_product_attention(frames[None, None], keys, keys, offsets, scale=2 / temperature)


def plain_assign(mix, z, codebook, weight, bias, temperature, mask):
    mixed = mix(z.flatten(0, 1), F.linear(codebook, weight, bias), temperature).view(z.shape)
    return mixed if mask is None else mixed * mask[..., None]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("spread", [False, True], ids=["peaked", "spread"])
@pytest.mark.parametrize("shape", SHAPES)
def test_soft_assign(contest, shape, spread, backward):
    leaves, mask, frames = inputs_of(shape)
    K, D = leaves[1].shape
    temperature = 2 * D**0.5 if spread else 1.0
    upstream = torch.randn_like(leaves[0]) if backward else None

    def call(assign, *first):
        return as_call(partial(assign, *first, *leaves, temperature=temperature, mask=mask), leaves, upstream)

    rivals = {
        "softmax": call(plain_assign, by_softmax),
        "SDPA": call(plain_assign, by_attention),
        "softmax, compiled": call(compiled(plain_assign), by_softmax),
    }
    # The kernel also computes the distances again in a spread backward pass, which is not counted.
    products = (6 if backward else 2) if spread else 1
    operations = 2 * K * D * (products * frames + (3 if backward else 1) * D)
    name = f"soft_assign {describe(shape, backward)}, temperature {temperature:.0f}"
    contest(name, call(vtgfast.soft_assign), rivals, operations)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_soft_assign_memory(note):
    added = added_megabytes("soft_assign")
    note(f"soft_assign B 8, T 7200, D 256, K 8192, with backward: adds {added:.0f} MB; [B, T, K] is 1.9 GB")
    assert 0 < added < 300
