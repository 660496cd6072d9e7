from typing import ClassVar

import torch
from torch.nn import functional as F

from tests.support import strategies
from tests.support.cases import present
from tests.support.op import DifferentiableOp
from tests.support.strategies import BATCHES, EDGES, WIDTHS

PARTS = ("conv_weight", "conv_bias", "norm_weight", "norm_bias")
KINK_MARGIN = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def levels_of(tensors, depths):
    return [
        [tuple(tensors[f"levels[{level}][{stage}] {part}"] for part in PARTS) for stage in range(depth)]
        for level, depth in enumerate(depths)
    ]


def _convolve(x, weight, bias):
    if x.shape[1] < 2 or x.numel() == 0:  # which conv1d refuses
        return x[:, : x.shape[1] // 2]
    return F.conv1d(x.mT, weight, bias, stride=2).mT


def bias_clear_of_kink(values, wanted, margin):
    """By channel, the bias nearest to `wanted` that leaves all of `values` [rows, D] `margin` away from 0."""
    if values.numel() == 0:
        return wanted
    ordered = (-values).sort(0).values
    far = torch.full_like(ordered[:1], 1e9)
    low, high = torch.cat([-far, ordered]) + margin, torch.cat([ordered, far]) - margin
    candidates = torch.minimum(torch.maximum(wanted, low), high)
    distance = (candidates - wanted).abs().masked_fill(low > high, torch.inf)
    return candidates.gather(0, distance.argmin(0, keepdim=True))[0]


class ConvPyramid(DifferentiableOp):
    name = "conv_pyramid"
    defaults: ClassVar = {"B": 3, "T": 27, "D": 40, "depths": (0, 1, 2), "lengths": True}
    gpu_variants: ClassVar = {
        "D40": {"D": 40, "lengths": True},
        "D256": {"D": 256, "lengths": True},
        "D515": {"D": 515, "lengths": False},
    }
    threaded: ClassVar = {"B": 7, "T": 129, "D": 64}
    papers: ClassVar = {
        "qvhighlights": {"B": 64, "T": 75, "D": 256, "depths": (0, 1, 2, 3)},
        "long": {"B": 3, "T": 7200, "D": 256, "depths": (0, 1, 2, 3)},
    }
    batched = ("x", "lengths", "features", "mask")

    def build(self, random, B, T, D, depths, lengths, scale):
        given = random.lengths(B, T) if lengths else None
        lengths = torch.full((B,), T) if given is None else given
        inputs, masks = {"x": random.normal(B, T, D, scale=scale)}, []
        for level, depth in enumerate(depths):
            x = inputs["x"].double()
            for stage in range(depth):
                weight, bias = random.weight(D, D, 2), random.normal(D, scale=0.5)
                gain = 1 + random.normal(D, scale=0.2)
                gain[::5] *= -1
                x = F.layer_norm(_convolve(x, weight.double(), bias.double()), (D,), gain.double())
                real = torch.arange(x.shape[1]) < lengths[:, None] // 2 ** (stage + 1)
                wanted = random.normal(D, scale=0.3).double()
                shift = bias_clear_of_kink(x[real], wanted, KINK_MARGIN[random.dtype]).to(random.dtype)
                x = (x + shift).relu()
                for part, value in zip(PARTS, (weight, bias, gain, shift), strict=True):
                    inputs[f"levels[{level}][{stage}] {part}"] = value
            masks.append(torch.arange(T // 2**depth) < lengths[:, None] // 2**depth)
        real = {"x": torch.arange(T) < lengths[:, None], "features": torch.cat(masks, 1)}
        return {"inputs": inputs, "masks": present(lengths=given), "real": real}

    def recipes(self, target, pinned):
        def cost(B, T, D):
            return B * (T + 32) * (D + 32) ** 2 * (4 if target.interpreted else 1)

        sizes = strategies.sizes(pinned, 5e8 if target.on_gpu else 1.2e7, cost, B=BATCHES, T=EDGES, D=WIDTHS)
        depths = ((0, 1, 2, 3), (0,), (1,), (2, 0), (1, 1), (3, 1), (5,))
        recipes = strategies.recipes(target, pinned, sizes, depths=depths, lengths=(True, False))
        # LayerNorm over one or two channels is a step function: its gradient is all rounding.
        return recipes.map(lambda recipe: recipe | {"needs": ()} if recipe["D"] <= 2 else recipe)

    def bind(self, implementation, case):
        depths = case.recipe["depths"]

        def call(tensors):
            x = tensors["x"]
            result = implementation(x, levels_of(tensors, depths), lengths=tensors.get("lengths"))
            assert tuple(result.sizes) == tuple([x.shape[1] // 2**depth for depth in depths])
            return {"features": result.features, "mask": result.mask}

        return call

    def registered_arguments(self, tensors, case):
        parameters = [value for name, value in tensors.items() if name.startswith("levels")]
        return [tensors["x"], tensors.get("lengths"), parameters, list(case.recipe["depths"])]

    def plain(self, tensors, case, found):
        features = []
        for stages in levels_of(tensors, case.recipe["depths"]):
            x = tensors["x"]
            for weight, bias, gain, shift in stages:
                x = F.relu(F.layer_norm(_convolve(x, weight, bias), gain.shape, gain, shift))
            features.append(x if stages else F.relu(x))
        features = case.padded("features", torch.cat(features, 1), 0)
        return {"features": features, "mask": case.real["features"].to(features.device)}


OP = ConvPyramid()
