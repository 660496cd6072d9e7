from typing import Any

from torch import Tensor

from vtgfast import reference
from vtgfast.ops import backends, checks
from vtgfast.ops.codebook_assign import check_codes
from vtgfast.ops.fused import FusedOp, public_op


def soft_assign(
    z: Tensor,
    codebook: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """The codes, weighted by the softmax of minus their squared distance to a frame over `temperature`.

    The codes are `linear(codebook, weight, bias)`.

    Shapes: z and the result [B, T, D]; codebook [K, C]; weight [D, C], or None if C is D; bias [D];
    mask [B, T].
    """
    inputs = check_codes(z, codebook, weight, bias, mask)
    return _soft_assign(*inputs, checks.positive("temperature", temperature), backends.requested())


def _reference(*arguments: Any) -> tuple[Tensor]:
    *tensors, mask, temperature = arguments
    return (reference.soft_assign(*tensors, temperature=temperature, mask=mask),)


_FUSED = FusedOp("soft_assign", _reference, "float temperature")


@public_op(
    "soft_assign(Tensor z, Tensor codebook, Tensor? weight, Tensor? bias, Tensor? mask, float temperature, "
    "str? backend) -> Tensor"
)
def _soft_assign(*arguments: Any) -> Tensor:
    *inputs, temperature, backend = arguments
    return _FUSED(backend, inputs, temperature)[0]
