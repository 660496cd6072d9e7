"""The moment-quantization model's heads. Internal to that model."""

from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import backends, checks
from vtgfast.ops.fused import FusedOp, public_op
from vtgfast.reference.conv_head import conv_head as reference


def conv_head(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    levels: Tensor,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Two convolutions of kernel 3 with a ReLU between. Each reads padding and other `levels` as zeros.

    Shapes: x [B, M, D]; hidden_weight [D, D, 3]; hidden_bias [D]; output_weight [K, D, 3]; output_bias [K];
    levels [M], int64; mask [B, M]; the result [B, M, K].
    """
    x = checks.features("x", x, ("B", "M", "D"))
    width = x.shape[2]
    hidden_weight = checks.features("hidden_weight", hidden_weight, (width, width, 3), x)
    hidden_bias = checks.features("hidden_bias", hidden_bias, (width,), x)
    output_weight = checks.features("output_weight", output_weight, ("K", width, 3), x)
    output_bias = checks.features("output_bias", output_bias, (output_weight.shape[0],), x)
    if checks.tensor("levels", levels, (x.shape[1],), x).dtype != torch.int64:
        raise TypeError(f"levels must be int64, not {levels.dtype}")
    weights = hidden_weight, hidden_bias, output_weight, output_bias
    return _conv_head(x, *weights, levels, checks.mask("mask", mask, x), backends.requested())


_FUSED = FusedOp("conv_head", lambda *inputs: (reference(*inputs[:-1], mask=inputs[-1]),))


@public_op(
    "conv_head(Tensor x, Tensor hidden_weight, Tensor hidden_bias, Tensor output_weight, Tensor output_bias, "
    "Tensor levels, Tensor? mask, str? backend) -> Tensor"
)
def _conv_head(*arguments: Any) -> Tensor:
    *inputs, backend = arguments
    return _FUSED(backend, inputs)[0]
