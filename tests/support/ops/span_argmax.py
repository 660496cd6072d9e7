from typing import ClassVar

import numpy as np
import torch

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import Op
from tests.support.strategies import BATCHES, EDGES

VALUES = ("ties", "normal", "rounded", "constant", "rising", "falling", "infinite", "nan")


def _scores(random, values, B, T, scale):
    start, end = random.normal(B, T, scale=scale), random.normal(B, T, scale=scale)
    if values == "ties":
        start, end = start.round().clamp(max=1), end.round().clamp(max=1)
    elif values == "rounded":
        # Different addends whose float32 sums are equal: the small one is mostly rounded away.
        large = (4096 + 32 * random.integers(2, B, T)).to(start.dtype)
        small, flip = end * 2.0**-13, random.integers(2, B, 1).bool()
        start, end = torch.where(flip, small, large), torch.where(flip, large, small)
    elif values == "constant":
        start, end = torch.zeros_like(start), torch.zeros_like(end)
    elif values in ("rising", "falling"):
        # The best start lies after the best end, or as far before it as can be.
        start = start.sort(descending=values == "falling").values
        end = end.sort(descending=values == "rising").values
    elif values == "infinite":
        for scores in (start, end):
            scores[random.integers(4, B, T) <= random.integers(4, B, 1)] = -torch.inf
            scores[random.integers(3 * T + 1, B, T) == 0] = torch.inf
    elif values == "nan":
        for scores in (start, end):
            scores[random.integers(2 * T + 1, B, T) == 0] = torch.nan
    return start, end


def _brute_force(start, end, real, k, max_length, strict, nms_iou):
    """The k best (s, e, score) of one sample, from the list of all its pairs."""
    if np.isnan(start[real]).any() or np.isnan(end[real]).any():
        return [(-1, -1, np.nan)] * k
    allowed = np.triu(real[:, None] & real, int(strict))
    if max_length is not None and max_length < len(real):
        allowed = np.tril(allowed, max_length)
    s, e = allowed.nonzero()  # by s, then e, so that the first maximum wins a tie
    with np.errstate(invalid="ignore", over="ignore"):
        scores = start[s] + end[e]
    scores[np.isnan(scores)] = -np.inf  # opposite infinities

    taken = []
    while len(taken) < k and len(s):
        best = scores.argmax()
        taken.append((s[best], e[best], scores[best]))
        if len(taken) == k:
            break
        keep = np.arange(len(s)) != best
        if nms_iou is not None:
            shared = np.maximum(np.minimum(e, e[best]) + 1 - np.maximum(s, s[best]), 0)
            covered = (e + 1 - s) + (e[best] + 1 - s[best]) - shared
            keep &= shared / covered < nms_iou
        s, e, scores = s[keep], e[keep], scores[keep]
    return taken + [(-1, -1, -np.inf)] * (k - len(taken))


class SpanOp(Op):
    """What `span_argmax` and `span_topk` share."""

    defaults: ClassVar = {"B": 3, "T": 37, "mask": "holes", "values": "ties", "max_length": 9, "strict": True}
    gpu_variants: ClassVar = {"masked": {"mask": "holes"}, "unmasked": {"mask": None}}
    choices: ClassVar = {
        "mask": MASKS,
        "values": VALUES,
        "max_length": (9, None, None, None, None, 0, 1, 2, 7, 8, 16, 31, 32, 64, 100, 256, 1025, 2**62),
        "strict": (True, False),
    }
    threaded: ClassVar = {"B": 48, "T": 129}
    papers: ClassVar = {
        "charades": {"B": 32, "T": 128, "values": "normal", "max_length": None},
        "long": {"B": 1, "T": 7200, "values": "normal", "max_length": None, "mask": "full"},
    }
    batched = ("start", "end", "mask", "score")

    def build(self, random, B, T, mask, values, scale, **options):
        start, end = _scores(random, values, B, T, scale)
        real = random.mask(mask, B, T)
        return {
            "inputs": {"start": start, "end": end},
            "masks": present(mask=real),
            "options": options,
            "real": present(start=real, end=real),
        }

    def recipes(self, target, pinned):
        lengths = (*EDGES, 511, 513, 1025) if target.fused else EDGES
        sizes = strategies.sizes(pinned, 1500, lambda B, T: B * T, B=BATCHES, T=lengths)
        return strategies.recipes(target, pinned, sizes, **self.choices)

    def judge(self, case, results, device):
        wide = torch.promote_types(case.dtype, torch.float32)
        start, end = (case.inputs[name].to(wide).numpy() for name in ("start", "end"))
        real = case.masks["mask"].numpy() if case.masks else np.ones(start.shape, bool)
        options = {"k": 1, "nms_iou": None} | case.options
        spans = [_brute_force(*sample, **options) for sample in zip(start, end, real, strict=True)]
        shape = (len(start), options["k"]) if "k" in case.options else (len(start),)
        assert list(results.outputs) == ["start", "end", "score"]
        for field, (name, found) in enumerate(results.outputs.items()):
            values = [[span[field] for span in sample] for sample in spans]
            expected = torch.tensor(np.array(values, np.float64)).reshape(shape)
            expected = expected.to(device, wide if name == "score" else torch.int64)
            torch.testing.assert_close(
                found, expected, rtol=0, atol=0, equal_nan=True, msg=f"{name} of {case!r}:\n{{}}".format
            )


class SpanArgmax(SpanOp):
    name = "span_argmax"


OP = SpanArgmax()
