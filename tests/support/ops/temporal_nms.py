from typing import ClassVar

import numpy as np
import torch

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import Op
from tests.support.strategies import BATCHES, EDGES


def _final_scores(windows, scores, iou, method, sigma):
    """Greedy suppression of one sample's real windows, in the precision of the arrays."""
    scores, waiting = scores.copy(), np.arange(len(scores))
    while len(waiting):
        best = waiting[scores[waiting].argmax()]
        waiting = waiting[waiting != best]
        (start, end), others = windows[best], windows[waiting]
        shared = np.maximum(np.minimum(others[:, 1], end) - np.maximum(others[:, 0], start), 0)
        covered = (others[:, 1] - others[:, 0]) + (end - start) - shared
        ratio = np.divide(shared, covered, out=np.zeros_like(shared), where=covered > 0)
        if method == "hard":
            scores[waiting] = np.where(ratio >= ratio.dtype.type(iou), 0, scores[waiting])
        else:
            scores[waiting] *= 1 - ratio if method == "linear" else np.exp(-(ratio**2) / sigma)
    return scores


class TemporalNms(Op):
    name = "temporal_nms"
    defaults: ClassVar = {
        "B": 3,
        "M": 19,
        "mask": "holes",
        "values": "grid",
        "iou": 0.5,
        "method": "hard",
        "sigma": 0.5,
    }
    gpu_variants: ClassVar = {
        "hard": {"mask": "holes", "method": "hard"},
        "linear": {"mask": None, "method": "linear"},
    }
    threaded: ClassVar = {"B": 16, "M": 65}
    papers: ClassVar = {
        "qvhighlights": {"B": 64, "M": 139, "values": "positive", "iou": 0.7},
        "long": {"B": 1, "M": 13500, "values": "positive", "method": "linear", "mask": None},
    }
    batched = ("windows", "scores", "mask", "order")

    def build(self, random, B, M, mask, values, scale, **options):
        if values == "grid":  # tied scores, repeated and empty windows, IoUs right on the threshold
            starts, lengths = random.integers(12, B, M), random.integers(11, B, M)
            scores = random.integers(6, B, M) / 4
        else:
            starts, lengths = random.normal(B, M, scale=20).abs(), random.normal(B, M, scale=10).abs()
            scores = random.normal(B, M) if values == "signed" else random.normal(B, M).sigmoid()
        windows = torch.stack([starts, starts + lengths], -1) * scale
        real = random.mask(mask, B, M)
        return {
            "inputs": {"windows": windows.to(random.dtype), "scores": scores.to(random.dtype)},
            "masks": present(mask=real),
            "options": options,
            "real": present(windows=real, scores=real),
        }

    def recipes(self, target, pinned):
        budget = 4000 if target.on_gpu else 130 if target.interpreted else 400
        sizes = strategies.sizes(pinned, budget, lambda B, M: B * M, B=BATCHES, M=(*EDGES, 1030))
        choices = {"values": ("grid", "positive", "signed"), "iou": (0.5, 0.7, 0.3, 0.6, 0.0, 1.0)}
        return strategies.recipes(target, pinned, sizes, mask=MASKS, method=("hard", "linear"), **choices)

    def judge(self, case, results, device):
        wide = torch.promote_types(case.dtype, torch.float32)
        order, scores = results.outputs["order"], results.outputs["scores"]
        assert (order.dtype, scores.dtype) == (torch.int64, wide)
        assert order.shape == scores.shape == case.inputs["scores"].shape
        assert order.device.type == scores.device.type == torch.device(device).type

        for i, (found_order, found) in enumerate(zip(order.tolist(), scores.cpu().numpy(), strict=True)):
            where = f"sample {i} of {case!r}"
            real = case.masks["mask"][i].numpy().nonzero()[0] if case.masks else np.arange(len(found))
            given = (case.inputs[name][i].to(wide).numpy()[real] for name in ("windows", "scores"))
            final = _final_scores(*given, **case.options)
            ranks, missing = np.argsort(-final, kind="stable"), len(found) - len(real)
            # But for exp, every step is one correctly rounded operation, so near ties fall the same way.
            assert found_order == real[ranks].tolist() + [-1] * missing, where
            np.testing.assert_allclose(found, np.pad(final[ranks], (0, missing)), 1e-5, 1e-37, err_msg=where)


OP = TemporalNms()
