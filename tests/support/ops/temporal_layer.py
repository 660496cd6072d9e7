from typing import ClassVar

import torch
from torch.nn import functional as F

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import DifferentiableOp
from tests.support.ops.conv_pyramid import KINK_MARGIN, bias_clear_of_kink
from tests.support.strategies import BATCHES, EDGES
from vtgfast.ops.temporal_layer import temporal_layer
from vtgfast.reference.temporal_layer import temporal_layer as reference

_NAMES = [f"weights[{i}]" for i in range(26)]


def _weights(tensors):
    return [tensors[name] for name in _NAMES]


def _add(tensors, block, x, branch):
    if "factors" in tensors:
        branch = branch * tensors["factors"][:, block, None, None].to(x.dtype)
    return F.layer_norm(x + branch, x.shape[2:], *_weights(tensors)[20 + 2 * block : 22 + 2 * block])


def _attended(tensors, real, heads):
    """What the feed-forward layer reads."""
    weights, x = _weights(tensors), tensors["x"]
    places = tensors["places"].nan_to_num().to(x.dtype)

    def attend(first, sources, keys):
        q, k, v = (
            F.linear(source, *weights[first + 2 * i : first + 2 * i + 2])
            .unflatten(2, (heads, -1))
            .transpose(1, 2)
            for i, source in enumerate(sources)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, keys[:, None, None].to(x.device))
        return F.linear(mixed.transpose(1, 2).flatten(2), *weights[first + 6 : first + 8])

    x = _add(tensors, 0, x, attend(0, (x + places, tensors["words"], tensors["words"]), real["words"]))
    return _add(tensors, 1, x, attend(8, (x + places, x + places, x), real["x"]))


class TemporalLayer(DifferentiableOp):
    name = "temporal_layer"
    defaults: ClassVar = {
        **{"B": 3, "T": 19, "N": 5, "heads": 2, "head": 9, "H": 23},
        **{"mask": "holes", "word_mask": "holes", "factors": True},
    }
    threaded: ClassVar = {"B": 9, "T": 40, "head": 24, "H": 70}
    gpu_variants: ClassVar = {"any": {}}
    papers: ClassVar = {"qvhighlights": {"B": 8, "T": 75, "N": 16, "heads": 8, "head": 32, "H": 1024}}
    batched = ("x", "words", "places", "factors", "mask", "word_mask", "output")
    public = staticmethod(temporal_layer)

    def build(self, random, B, T, N, heads, head, H, mask, word_mask, factors, scale):
        D, weights = heads * head, []
        for rows, columns in [(D, D)] * 8 + [(H, D), (D, H)]:
            weights += [random.weight(rows, columns), random.normal(rows, scale=0.3)]
        for _ in range(3):
            weights += [1 + random.normal(D, scale=0.2), random.normal(D, scale=0.3)]
        # Large words as well would make each softmax a step function, whose gradient is all rounding.
        inputs = {"x": random.normal(B, T, D, scale=scale), "words": random.normal(B, N, D)}
        inputs |= dict(zip(_NAMES, weights, strict=True))
        masks = present(
            places=random.normal(B, T, D),
            factors=(random.integers(4, B, 3) / 2).to(random.dtype) if factors else None,
            mask=random.mask(mask, B, T),
            word_mask=random.mask(word_mask, B, N),
        )
        frames = masks.get("mask", torch.ones(B, T, dtype=torch.bool))
        real = {
            "x": frames,
            "words": masks.get("word_mask", torch.ones(B, N, dtype=torch.bool)),
            "output": frames,
        }
        masks["places"][~frames] = torch.nan

        wide = {name: x.double() for name, x in inputs.items()}
        sums = F.linear(_attended(wide | masks, real, heads), wide[_NAMES[16]])[frames]
        bias = bias_clear_of_kink(sums, wide[_NAMES[17]], KINK_MARGIN[random.dtype])
        inputs[_NAMES[17]] = bias.to(random.dtype)
        return {"inputs": inputs, "masks": masks, "options": {"heads": heads}, "real": real}

    def recipes(self, target, pinned):
        def cost(B, T, N, head, H):
            return B * (T + N + 16) * head * (12 * head + T + H)

        # In a norm over fewer channels, one nearly constant frame makes most of the error, and luck decides.
        axes = {"B": BATCHES, "T": EDGES, "N": EDGES, "head": (24, 5, 8, 15, 16, 17, 33, 64), "H": EDGES}
        options = {"heads": (3, 1), "mask": MASKS, "word_mask": MASKS, "factors": (True, False)}
        return strategies.recipes(target, pinned, strategies.sizes(pinned, 4e6, cost, **axes), **options)

    def bind(self, implementation, case):
        def call(tensors):
            others = {name: x for name, x in tensors.items() if name not in _NAMES}
            return {"output": implementation(weights=_weights(tensors), **others, **case.options)}

        return call

    def registered_arguments(self, tensors, case):
        return super().registered_arguments(tensors | {"weights": _weights(tensors)}, case)

    def exact(self, tensors, case, found):
        return self.bind(reference, case)(tensors)

    def plain(self, tensors, case, found):
        x, weights = _attended(tensors, case.real, case.options["heads"]), _weights(tensors)
        output = _add(tensors, 2, x, F.linear(F.linear(x, *weights[16:18]).relu(), *weights[18:20]))
        return {"output": case.padded("output", output, 0)}


OP = TemporalLayer()
