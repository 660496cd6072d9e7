import functools
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}


def encoder_layer(
    x: Tensor,
    weights: Sequence[Tensor],
    heads: int,
    epsilon: float,
    activation: Callable[[Tensor], Tensor],
    *,
    causal: bool = False,
) -> Tensor:
    """A pre-norm transformer layer on [B, N, D]. `weights` has a weight and a bias for each part below."""
    query, key, value, output, expand, contract, first_norm, second_norm = zip(
        weights[::2], weights[1::2], strict=True
    )
    normed = F.layer_norm(x, x.shape[2:], *first_norm, epsilon)
    q, k, v = (
        F.linear(normed, *pair).unflatten(2, (heads, -1)).transpose(1, 2) for pair in (query, key, value)
    )
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), *output)
    normed = F.layer_norm(x, x.shape[2:], *second_norm, epsilon)
    return x + F.linear(activation(F.linear(normed, *expand)), *contract)
