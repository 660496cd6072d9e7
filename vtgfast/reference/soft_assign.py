from torch import Tensor

from vtgfast.reference.codebook_assign import project_codes, relative_distances
from vtgfast.reference.common import widen, zero_padding


def soft_assign(
    z: Tensor,
    codebook: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Replace each frame by a mixture of the codes, weighted by how near they are."""
    codes = project_codes(codebook, weight, bias)
    distances = relative_distances(widen(zero_padding(z, mask)), codes)
    return zero_padding((-distances / temperature).softmax(-1) @ codes, mask).to(z.dtype)
