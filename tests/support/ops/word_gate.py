from typing import ClassVar

import torch
from torch.nn import functional as F

from tests.support import strategies
from tests.support.cases import MASKS, present
from tests.support.op import DifferentiableOp
from tests.support.strategies import BATCHES, EDGES, WIDTHS


class WordGate(DifferentiableOp):
    name = "word_gate"
    defaults: ClassVar = {
        **{"B": 3, "T": 19, "N": 7, "D": 40, "Dq": 24, "A": None},
        **{"frame_mask": "holes", "word_mask": "holes", "gate_bias": True, "cancelling": False},
    }
    gpu_variants: ClassVar = {
        "D40": {"D": 40, "Dq": 24, "frame_mask": "holes", "word_mask": "holes", "gate_bias": True},
        "D129": {"D": 129, "Dq": 65, "frame_mask": None, "word_mask": None, "gate_bias": False},
        "D512": {"D": 512, "Dq": 512, "frame_mask": "lengths", "word_mask": "lengths", "gate_bias": True},
    }
    threaded: ClassVar = {"B": 7, "T": 65, "N": 9, "D": 96, "Dq": 48}
    papers: ClassVar = {
        "charades": gpu_variants["D512"] | {"B": 32, "T": 128, "N": 15},
        "activitynet": gpu_variants["D512"] | {"B": 32, "T": 240, "N": 25},
        "long": gpu_variants["D512"] | {"B": 1, "T": 7200, "N": 25, "frame_mask": "full"},
    }
    batched = ("frames", "words", "frame_mask", "word_mask", "output")

    def build(self, random, B, T, N, D, Dq, A, frame_mask, word_mask, gate_bias, cancelling, scale):
        A = D if A is None else A
        inputs = present(
            frames=random.normal(B, T, D, scale=scale),
            words=random.normal(B, N, Dq, scale=scale),
            w_v=random.weight(A, D),
            w_q=random.weight(A, Dq),
            b=random.normal(A, scale=0.5),
            p=random.normal(A, scale=2 / max(A, 1) ** 0.5),
            w_g=random.weight(D, Dq),
            b_g=random.normal(D, scale=0.5) if gate_bias else None,
        )
        if cancelling:
            # Both terms inside tanh are huge but their sum is not, so clamping either gives a wrong answer.
            shared, pick = random.normal(Dq, scale=scale), torch.arange(D) % Dq
            inputs["frames"] = random.normal(B, T, D) - shared[pick]
            inputs["words"] = random.normal(B, N, Dq) + shared
            inputs["w_v"] = torch.eye(D, dtype=random.dtype)
            inputs["w_q"] = torch.eye(Dq, dtype=random.dtype)[pick]
            inputs["w_g"] = inputs["w_g"] / scale
        frames, words = random.mask(frame_mask, B, T), random.mask(word_mask, B, N)
        return {
            "inputs": inputs,
            "masks": present(frame_mask=frames, word_mask=words),
            "real": present(frames=frames, words=words, output=frames),
        }

    def recipes(self, target, pinned):
        def cost(B, T, N, D, Dq):
            if target.interpreted:
                return B * (T + 16) * (N + 4) * (D + 32) * 4 + (B * T + 64) * D * (D + Dq) // 8
            return B * T * N * D + (B * (T + N) + 32) * D * (D + Dq) // 50

        budget = 4e7 if target.on_gpu else 1.5e6
        axes = {"B": BATCHES, "T": EDGES, "N": (9, *EDGES[:-3]), "D": WIDTHS, "Dq": WIDTHS}
        sizes = strategies.sizes(pinned, budget, cost, **axes)
        # On a GPU another width would cost another compilation.
        others = (None, 1, 17, 70, None) if target.backend in ("cpu", "reference") else (None,)
        return strategies.recipes(
            target, pinned, sizes, frame_mask=MASKS, word_mask=MASKS, gate_bias=(True, False), A=others
        )

    def plain(self, tensors, case, found):
        """One sample at a time, on its real words alone."""
        rows = []
        for i, (frames, words) in enumerate(zip(tensors["frames"], tensors["words"], strict=True)):
            if "word_mask" in tensors:
                words = words[tensors["word_mask"][i]]
            by_frame = F.linear(frames, tensors["w_v"], tensors["b"])
            hidden = torch.tanh(by_frame[:, None] + F.linear(words, tensors["w_q"]))
            context = torch.softmax(hidden @ tensors["p"], 1) @ words
            rows.append(frames * torch.sigmoid(F.linear(context, tensors["w_g"], tensors.get("b_g"))))
        return {"output": case.padded("output", torch.stack(rows) if rows else tensors["frames"], 0)}


OP = WordGate()
