from typing import ClassVar

import torch
from torch.nn import functional as F

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import DifferentiableOp
from tests.support.ops.conv_pyramid import KINK_MARGIN, bias_clear_of_kink
from tests.support.strategies import BATCHES, EDGES, WIDTHS
from vtgfast.ops.conv_head import conv_head
from vtgfast.reference.conv_head import conv_head as reference


def _convolve(x, weight, bias, levels, real):
    """Each level by itself."""
    if x.numel() == 0:  # which conv1d refuses
        return F.linear(x, weight[:, :, 1], bias)
    parts = (x * real[:, :, None]).split(levels.unique_consecutive(return_counts=True)[1].tolist(), 1)
    return torch.cat([F.conv1d(part.mT, weight, bias, padding=1).mT for part in parts], 1)


class ConvHead(DifferentiableOp):
    name = "conv_head"
    defaults: ClassVar = {"B": 3, "M": 27, "D": 37, "K": 2, "mask": "holes"}
    threaded: ClassVar = {"B": 9, "M": 60, "D": 40}
    gpu_variants: ClassVar = {"any": {}}
    papers: ClassVar = {"qvhighlights": {"B": 8, "M": 139, "D": 256, "mask": "lengths"}}
    batched = ("x", "mask", "output")
    public = staticmethod(conv_head)

    def build(self, random, B, M, D, K, mask, scale):
        x, weight = random.normal(B, M, D, scale=scale), random.weight(D, D, 3)
        given = random.mask(mask, B, M)
        real = torch.ones(B, M, dtype=torch.bool) if given is None else given
        levels = torch.bucketize(torch.arange(M), torch.tensor([M // 2, 3 * M // 4, M - 1]), right=True)
        sums = _convolve(x.double(), weight.double(), None, levels, real)[real]
        bias = bias_clear_of_kink(sums, random.normal(D, scale=0.5).double(), KINK_MARGIN[random.dtype])
        inputs = {"x": x, "hidden_weight": weight, "hidden_bias": bias.to(random.dtype)}
        inputs |= {"output_weight": random.weight(K, D, 3), "output_bias": random.normal(K, scale=0.5)}
        return {
            "inputs": inputs,
            "masks": present(levels=levels, mask=given),
            "real": {"x": real, "output": real},
        }

    def recipes(self, target, pinned):
        def cost(B, M, D):
            return (B * M + 32) * (D + 8) ** 2

        sizes = strategies.sizes(pinned, 1e7, cost, B=BATCHES, M=EDGES, D=WIDTHS)
        return strategies.recipes(target, pinned, sizes, mask=MASKS, K=(2, 1, 5))

    def exact(self, tensors, case, found):
        return self.bind(reference, case)(tensors)

    def plain(self, tensors, case, found):
        layout = tensors["levels"], case.real["x"].to(tensors["x"].device)
        hidden = _convolve(tensors["x"], tensors["hidden_weight"], tensors["hidden_bias"], *layout).relu()
        output = _convolve(hidden, tensors["output_weight"], tensors["output_bias"], *layout)
        return {"output": case.padded("output", output, 0)}


OP = ConvHead()
