import torch
from torch import Tensor
from torch.nn import functional as F

import vtgfast
from benchmarks.gpu.workload import Draw, Form, Workload

SHAPES = [{"B": 64, "T": 75, "D": 256, "K": 1024}, {"B": 8, "T": 7200, "D": 256, "K": 8192}]
TINY = {"B": 2, "T": 70, "D": 64, "K": 136}

# On unit-scale data a temperature of 1 gives a one-hot softmax, whose gradient would check nothing.
TEMPERATURE = 16.0


def build(draw: Draw, B: int, T: int, D: int, K: int) -> Workload:
    projector = [draw.normal(K, D), draw.weight(D, D), draw.normal(D, scale=0.1)]
    return Workload(
        inputs=[draw.normal(B, T, D), draw.mask(B, T), *projector],
        exact=_exact,
        ours=lambda z, mask, *codes: [vtgfast.soft_assign(z, *codes, temperature=TEMPERATURE, mask=mask)],
        rivals={"addmm": Form(_addmm), "sdpa-bias": Form(_sdpa_bias), "sdpa-channel": Form(_sdpa_channel)},
    )


def _exact(z: Tensor, mask: Tensor, *codes: Tensor) -> list[Tensor]:
    # A sample at a time, to bound the float64 temporaries.
    samples = zip(z.split(1), mask.split(1), strict=True)
    mixed = [vtgfast.reference.soft_assign(x, *codes, temperature=TEMPERATURE, mask=m) for x, m in samples]
    return [torch.cat(mixed)]


def _codes_and_offsets(*projector: Tensor) -> tuple[Tensor, Tensor]:
    """The logits are `2 z . code / TEMPERATURE + offset`."""
    codes = F.linear(*projector)
    return codes, codes.square().sum(1) / -TEMPERATURE


def _addmm(z: Tensor, mask: Tensor, *projector: Tensor) -> list[Tensor]:
    codes, offsets = _codes_and_offsets(*projector)
    logits = F.linear(z.flatten(0, 1), codes * (2 / TEMPERATURE), offsets)
    return [(logits.softmax(1) @ codes).view_as(z) * mask[..., None]]


def _sdpa_bias(z: Tensor, mask: Tensor, *projector: Tensor) -> list[Tensor]:
    codes, offsets = _codes_and_offsets(*projector)
    keys = codes.expand(z.shape[0], 1, -1, -1)
    bias = offsets.expand(z.shape[0], 1, z.shape[1], -1)
    mixed = F.scaled_dot_product_attention(z[:, None], keys, keys, bias, scale=2 / TEMPERATURE)
    return [mixed[:, 0] * mask[..., None]]


def _sdpa_channel(z: Tensor, mask: Tensor, *projector: Tensor) -> list[Tensor]:
    """The offsets ride in eight more channels, so that no [B, T, K] bias gradient is stored."""
    codes, offsets = _codes_and_offsets(*projector)
    queries = F.pad(z, (0, 8), value=TEMPERATURE / 2)[:, None]
    keys = torch.cat([codes, F.pad(offsets[:, None], (0, 7))], 1).expand(z.shape[0], 1, -1, -1)
    values = codes.expand(z.shape[0], 1, -1, -1)
    mixed = F.scaled_dot_product_attention(queries, keys, values, scale=2 / TEMPERATURE)
    return [mixed[:, 0] * mask[..., None]]
