import torch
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
    # Measured from the nearest code, so that a tiny temperature cannot make every logit infinite.
    excess = distances - distances.detach().amin(-1, keepdim=True)
    weights = (excess * -min(1 / temperature, torch.finfo(excess.dtype).max)).softmax(-1)
    return zero_padding(weights @ codes, mask).to(z.dtype)
