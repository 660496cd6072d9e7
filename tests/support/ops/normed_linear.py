from typing import ClassVar

import numpy as np
import torch
from torch.nn import functional as F

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import DifferentiableOp
from tests.support.strategies import BATCHES, EDGES, WIDTHS


class NormedLinear(DifferentiableOp):
    name = "normed_linear"
    defaults: ClassVar = {
        **{"B": 3, "T": 7, "N": 3, "C": 37, "E": 2, "D": 24},
        **{"mask": "holes", "bias": True, "relu": True, "dropout": 0.25},
    }
    threaded: ClassVar = {"B": 5, "T": 20, "N": 9, "C": 330, "D": 70}
    gpu_variants: ClassVar = {
        "C37": {"C": 37, "E": 2, "D": 24, "mask": "holes", "bias": True, "relu": True, "dropout": 0.25},
        "C768": {"C": 768, "E": 2, "D": 256, "mask": "lengths", "bias": True, "relu": False, "dropout": 0.5},
        "C256": {"C": 256, "E": 0, "D": 256, "mask": "lengths", "bias": True, "relu": True, "dropout": 0.5},
        "C515": {"C": 515, "E": 0, "D": 257, "mask": None, "bias": False, "relu": False, "dropout": 0.0},
    }
    papers: ClassVar = {
        "qvhighlights": gpu_variants["C768"] | {"B": 3, "T": 75, "N": 50},
        "hidden": gpu_variants["C256"] | {"B": 3, "T": 75, "N": 50},
    }
    batched = ("x", "extra", "keep", "mask", "output")

    def build(self, random, B, T, N, C, E, D, mask, bias, relu, dropout, scale):
        inputs = present(
            x=random.normal(B, T, N, C, scale=scale),
            weight=random.weight(D, C + E),
            norm_weight=1 + random.normal(C + E, scale=0.25),
            norm_bias=random.normal(C + E, scale=0.5),
            bias=random.normal(D, scale=0.5) if bias else None,
        )
        real = random.mask(mask, B, T)
        extra = random.normal(B, T, E, scale=scale) if E else None
        if E and real is not None:
            extra[~real] = torch.nan
        keep = random.integers(256, B, T, N, (C + E + 7) // 8).byte() if dropout else None
        return {
            "inputs": inputs,
            "masks": present(extra=extra, keep=keep, mask=real),
            "options": {"relu": relu, "dropout": dropout},
            "real": present(x=real, output=real),
        }

    def recipes(self, target, pinned):
        def cost(B, T, N, C, D):
            return (B * T * N + 32) * (C + 8) * (D + 32)

        # One or two channels normalise to constants, whose gradient is rounding alone.
        widths = [width for width in WIDTHS if width > 2]
        axes = {"B": BATCHES, "T": EDGES, "N": (3, 1, 50), "C": widths, "D": WIDTHS}
        options = {"E": (2, 0, 9), "bias": (True, False), "relu": (True, False), "dropout": (0.5, 0.0)}
        budget = 2e9 if target.on_gpu else 4e5 if target.interpreted else 3e7
        sizes = strategies.sizes(pinned, budget, cost, **axes)
        return strategies.recipes(target, pinned, sizes, mask=MASKS, **options)

    def plain(self, tensors, case, found):
        x = tensors["x"].relu() if case.options["relu"] else tensors["x"]
        if "extra" in tensors:
            extra = tensors["extra"].nan_to_num().to(x.dtype).repeat_interleave(x.shape[2], 1)
            x = torch.cat([x, extra.view(*x.shape[:3], extra.shape[2])], 3)
        x = F.layer_norm(x, x.shape[3:], tensors["norm_weight"], tensors["norm_bias"])
        if "keep" in tensors:
            kept = np.unpackbits(tensors["keep"].cpu().numpy(), axis=3, count=x.shape[3], bitorder="little")
            x = x * torch.from_numpy(kept).to(x.device) / (1 - case.options["dropout"])
        return {"output": case.padded("output", F.linear(x, tensors["weight"], tensors.get("bias")), 0)}


OP = NormedLinear()
