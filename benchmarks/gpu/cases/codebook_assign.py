import torch
from torch import Tensor
from torch.nn import functional as F

import vtgfast
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 64, "T": 75, "D": 256, "K": 1024}, {"B": 8, "T": 7200, "D": 256, "K": 8192}]
TINY = {"B": 2, "T": 70, "D": 128, "K": 150}


def build(draw: Draw, B: int, T: int, D: int, K: int) -> Workload:
    projector = [draw.normal(K, D), draw.weight(D, D), draw.normal(D, scale=0.1)]
    # Frames lie around a tenth of the codes, so gradients collide as in training and no choice is a near tie.
    z = F.linear(*projector)[draw.integers(0, K // 10, B, T) * 10] + draw.normal(B, T, D, scale=0.5)
    return Workload(
        inputs=[z, draw.mask(B, T), *projector],
        exact=lambda z, mask, *codes: vtgfast.reference.codebook_assign(z, *codes, mask=mask),
        ours=lambda z, mask, *codes: vtgfast.codebook_assign(z, *codes, mask=mask),
        rivals={"addmm": Form(_rival)},
        loss_scale=z.numel() / 2,
    )


def _rival(z: Tensor, mask: Tensor, codebook: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    codes = F.linear(codebook, weight, bias)
    fixed = codes.detach()
    nearest = torch.addmm(fixed.square().sum(1), z.detach().flatten(0, 1), fixed.T, alpha=-2).argmin(1)
    quantized = codes.index_select(0, nearest).view_as(z) * mask[..., None]
    chosen, frames = quantized.float(), (z * mask[..., None]).float()
    elements = mask.sum() * z.shape[2]
    return [
        torch.where(mask, nearest.view_as(mask), -1),
        quantized,
        F.mse_loss(chosen, frames.detach(), reduction="sum") / elements,
        F.mse_loss(frames, chosen.detach(), reduction="sum") / elements,
        nearest.new_zeros(codes.shape[0]).scatter_add_(0, nearest, mask.flatten().long()),
    ]
