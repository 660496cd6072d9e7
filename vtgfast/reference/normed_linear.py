import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.reference.common import linear, widen


def unpack_bits(packed: Tensor, count: int) -> Tensor:
    """The first `count` bits of each row of bytes, lowest first, as booleans."""
    places = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> places & 1).flatten(-2)[..., :count].bool()


def normed_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    extra: Tensor | None = None,
    relu: bool = False,
    dropout: float = 0.0,
    keep: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """LayerNorm, dropout and a linear layer on every token. With no `keep`, nothing is dropped."""
    dtype = widen(weight).dtype
    tokens = (x.relu() if relu else x).to(dtype)
    if extra is not None:
        tokens = torch.cat([tokens, extra.detach().to(dtype)[:, :, None].expand(-1, -1, x.shape[2], -1)], 3)
    if mask is not None:
        tokens = torch.where(mask[:, :, None, None], tokens, 0)
    tokens = F.layer_norm(tokens, norm_weight.shape, widen(norm_weight), widen(norm_bias))
    if keep is not None:
        tokens = torch.where(unpack_bits(keep, tokens.shape[3]), tokens / (1 - dropout), 0)
    result = linear(tokens, weight, bias)
    return (result if mask is None else torch.where(mask[:, :, None, None], result, 0)).to(weight.dtype)
