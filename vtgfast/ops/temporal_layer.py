"""The moment-quantization model's transformer layer. Internal to that model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vtgfast.ops import backends, checks
from vtgfast.ops.fused import FusedOp, public_op
from vtgfast.reference.temporal_layer import temporal_layer as reference

_WEIGHTS = 26
_EXPAND = 16  # the place of the weight that sets H


def temporal_layer(
    x: Tensor,
    words: Tensor,
    places: Tensor,
    weights: Sequence[Tensor],
    *,
    heads: int,
    factors: Tensor | None = None,
    mask: Tensor | None = None,
    word_mask: Tensor | None = None,
) -> Tensor:
    """Attention to the words, attention among the frames, and a feed-forward layer with a ReLU.

    Each of the three is scaled by its sample's factor, added to its input and put through a LayerNorm.
    `places` are added to the frames that serve as queries or keys. They and `factors` get no gradient.
    Attention to no real word gives its output layer's bias.

    `weights` has a weight and then a bias for: the query, key, value and output layers of each attention,
    [D, D]; the feed-forward layers, [H, D] and [D, H]; and the three norms, [D].

    Shapes: x, places and the result [B, T, D]; words [B, N, D]; factors [B, 3]; mask [B, T];
    word_mask [B, N].
    """
    x = checks.features("x", x, ("B", "T", "D"))
    batch, _, width = x.shape
    words = checks.features("words", words, (batch, "N", width), x)
    places = checks.floats("places", checks.tensor("places", places, x.shape, x), x.shape)
    if factors is not None:
        checks.tensor("factors", factors, (batch, 3), x)
        factors = checks.floats("factors", factors, (batch, 3)).detach().to(x.dtype)
    if width % checks.at_least_one("heads", heads) or not width:
        raise ValueError(f"heads, {heads}, must split the {width} channels of x into equal parts")
    if not isinstance(weights, list | tuple) or len(weights) != _WEIGHTS:
        raise ValueError(f"weights must be a list of {_WEIGHTS} tensors")
    hidden = checks.tensor(f"weights[{_EXPAND}]", weights[_EXPAND], ("H", width)).shape[0]
    shapes = [(width, width), (width,)] * 8 + [(hidden, width), (hidden,), (width, hidden)] + [(width,)] * 7
    weights = [checks.features(f"weights[{i}]", weights[i], shape, x) for i, shape in enumerate(shapes)]
    masks = checks.mask("mask", mask, x), checks.mask("word_mask", word_mask, words)
    places = places.detach().to(x.dtype)
    return _temporal_layer(x, words, places, factors, *masks, weights, heads, backends.requested())


def _reference(*arguments: Any) -> tuple[Tensor]:
    x, words, places, factors, mask, word_mask, *weights, heads = arguments
    return (
        reference(x, words, places, weights, heads=heads, factors=factors, mask=mask, word_mask=word_mask),
    )


_FUSED = FusedOp("temporal_layer", _reference, "int heads")


@public_op(
    "temporal_layer(Tensor x, Tensor words, Tensor places, Tensor? factors, Tensor? mask, Tensor? word_mask, "
    "Tensor[] weights, int heads, str? backend) -> Tensor"
)
def _temporal_layer(*arguments: Any) -> Tensor:
    *inputs, weights, heads, backend = arguments
    return _FUSED(backend, (*inputs, *weights), heads)[0]
