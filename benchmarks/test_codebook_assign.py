import sys
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from benchmarks.codes import SHAPES, describe, inputs_of
from benchmarks.contest import as_call, compiled
from benchmarks.memory import added_megabytes


def plain_assign(z, codebook, weight, bias, mask):
    codes, frames = F.linear(codebook, weight, bias), z.flatten(0, 1)
    with torch.no_grad():
        nearest = torch.addmm(codes.square().sum(1), frames, codes.T, alpha=-2).min(1).indices
    quantized = codes.index_select(0, nearest)
    real, share = torch.ones_like(nearest), 1.0
    if mask is not None:
        real, share = mask.flatten().long(), mask.numel() / mask.sum()
        quantized, frames = quantized * mask.view(-1, 1), frames * mask.view(-1, 1)
    counts = nearest.new_zeros(len(codes)).scatter_add_(0, nearest, real)
    codebook_loss = F.mse_loss(quantized, frames.detach()) * share
    commitment_loss = (
        F.mse_loss(frames, quantized.detach()) * share if torch.is_grad_enabled() else codebook_loss
    )
    indices = torch.where(real > 0, nearest, -1).view(z.shape[:2])
    return indices, quantized.view(z.shape), codebook_loss, commitment_loss, counts


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_codebook_assign(contest, shape, backward):
    leaves, mask, frames = inputs_of(shape)
    upstream = [torch.randn_like(leaves[0]), torch.tensor(1.0), torch.tensor(0.25)] if backward else None

    def call(assign):
        return as_call(partial(assign, *leaves, mask=mask), leaves, upstream)

    rivals = {"addmm and min": call(plain_assign), "addmm and min, compiled": call(compiled(plain_assign))}
    K, D = leaves[1].shape
    used = int(vtgfast.codebook_assign(*leaves, mask=mask).counts.count_nonzero())
    operations = 2 * K * D * (frames + D) + backward * 4 * used * D * D
    contest(f"codebook_assign {describe(shape, backward)}", call(vtgfast.codebook_assign), rivals, operations)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_codebook_assign_memory(note):
    added = added_megabytes("codebook_assign")
    note(
        f"codebook_assign B 8, T 7200, D 256, K 8192, with backward: adds {added:.0f} MB; [B, T, K] is 1.9 GB"
    )
    assert 0 < added < 300
