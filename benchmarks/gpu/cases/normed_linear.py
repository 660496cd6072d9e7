"""The adapter's two layers. With extra channels x is a feature, and gets no gradient; without, it is the
hidden layer, and goes through a ReLU. The dropout's mask is given to every contender, and not drawn.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vtgfast
from benchmarks.gpu.cases import on_triton
from benchmarks.gpu.workload import Draw, Form, Function, Workload
from vtgfast.reference.normed_linear import unpack_bits

SHAPES = [
    {"B": 64, "T": 75, "P": 50, "C": 768, "E": 2, "D": 256},
    {"B": 64, "T": 75, "P": 50, "C": 256, "E": 0, "D": 256},
]
TINY = {"B": 2, "T": 15, "P": 5, "C": 72, "E": 2, "D": 64}
DROPOUT = 0.5
_SAMPLES = 4  # at a time, to bound the float64 temporaries


def build(draw: Draw, B: int, T: int, P: int, C: int, E: int, D: int) -> Workload:
    x, mask, extra = draw.normal(B, T, P, C), draw.mask(B, T), draw.normal(B, T, E) if E else None
    keep = draw.integers(0, 256, B, T, P, (C + E + 7) // 8).byte()
    kept = unpack_bits(keep, C + E)
    norm = [1 + draw.normal(C + E, scale=0.1), draw.normal(C + E, scale=0.1)]
    parameters = [*norm, draw.weight(D, C + E), draw.normal(D, scale=0.1)]

    def fed(function: Function) -> Function:
        return functools.partial(function, x) if E else function

    def call(op: Function, rows: slice, x: Tensor, *parameters: Tensor) -> Tensor:
        given = {"extra": extra[rows] if E else None, "keep": keep[rows], "mask": mask[rows]}
        return op(x[rows], *parameters, relu=not E, dropout=DROPOUT, **given)

    def exact(*inputs: Tensor) -> list[Tensor]:
        part = functools.partial(checkpoint, call, vtgfast.reference.normed_linear, use_reentrant=False)
        return [torch.cat([part(slice(i, i + _SAMPLES), *inputs) for i in range(0, B, _SAMPLES)])]

    def ours(*inputs: Tensor) -> list[Tensor]:
        return [call(vtgfast.normed_linear, slice(None), *inputs)]

    def rival(padding: int, packed: bool) -> Form:
        def function(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
            tokens = torch.cat([x, extra[:, :, None].expand(-1, -1, P, -1)], 3) if E else x.relu()
            tokens = F.layer_norm(tokens, (C + E,), gain, shift)
            tokens = tokens * (unpack_bits(keep, C + E) if packed else kept)
            weight = weight / (1 - DROPOUT)
            if padding:
                tokens, weight = F.pad(tokens, (0, padding)), F.pad(weight, (0, padding))
            return [F.linear(tokens, weight, bias) * mask[:, :, None, None]]

        return Form(function if not E else lambda *parameters: function(x, *parameters), eager=not packed)

    # cuBLAS is much slower on rows that are not aligned.
    padding = -(C + E) % 8
    rivals = {"modules": rival(0, False), "bits": rival(padding, True)}
    return Workload(
        inputs=parameters if E else [x, *parameters],
        exact=fed(exact),
        ours=fed(ours),
        rivals=rivals | ({"aligned": rival(padding, False)} if padding else {}),
        own_forms=on_triton(draw, fed(ours)),
    )
