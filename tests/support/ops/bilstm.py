from typing import ClassVar

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support import strategies
from tests.support.cases import present
from tests.support.op import DifferentiableOp
from tests.support.strategies import BATCHES, EDGES, WIDTHS
from vtgfast.ops.bilstm import bilstm
from vtgfast.reference.bilstm import bilstm as reference_bilstm


def torch_lstm(D, H, layers, **options):
    return torch.nn.LSTM(D, H, layers, batch_first=True, bidirectional=True, **options)


def _weights(tensors):
    return {name: x for name, x in tensors.items() if name not in ("x", "lengths", "h_0", "c_0")}


class BiLSTM(DifferentiableOp):
    """Implementations have the reference's signature: `(x, weights, *, lengths) -> output, h_n, c_n`."""

    name = "bilstm"
    defaults: ClassVar = {"B": 3, "T": 9, "D": 24, "H": 20, "layers": 1, "lengths": True, "state": False}
    gpu_variants: ClassVar = {"ragged": {"lengths": True}, "even": {"lengths": False}}
    threaded: ClassVar = {"B": 19, "T": 17, "D": 64, "H": 48}
    papers: ClassVar = {
        "charades": {"B": 32, "T": 128, "D": 512, "H": 256, "layers": 2},
        "long": {"B": 1, "T": 7200, "D": 512, "H": 256, "lengths": False},
    }
    batched = ("x", "lengths", "output")
    never_empty = ("D",)

    @staticmethod
    def public(x, weights, *, lengths, hx=None):
        return bilstm(x, lengths, weights, weights[0].shape[1], weights[1].shape[1], 0.0, True, hx=hx)

    def build(self, random, B, T, D, H, layers, lengths, state, scale):
        inputs = {"x": random.normal(B, T, D, scale=scale)}
        for name, weight in torch_lstm(D, H, layers, device="meta").named_parameters():
            inputs[name] = (
                random.weight(*weight.shape) if weight.ndim == 2 else random.normal(4 * H, scale=0.3)
            )
        if state:
            inputs |= {name: random.normal(2 * layers, B, H) for name in ("h_0", "c_0")}
        given = random.lengths(B, T) if lengths else None
        real = torch.arange(T) < given[:, None] if lengths else None
        return {"inputs": inputs, "masks": present(lengths=given), "real": present(x=real, output=real)}

    def recipes(self, target, pinned):
        def cost(B, T, D, H):  # the yardsticks take one step at a time, so a step costs even when it is small
            return (T + 4) * (4e4 + (B + 2) * H * (D + H))

        axes = {"B": (*BATCHES, 6, 7, 13, 17, 33), "T": (9, *EDGES), "D": WIDTHS, "H": EDGES}
        long = target.on_gpu or strategies.thorough()
        sizes = strategies.sizes(pinned, 1.1e7 if long else 2e6, cost, **axes)
        return strategies.recipes(
            target, pinned, sizes, layers=(2, 1, 1, 1, 3), lengths=(True, True, False), state=(True, False)
        )

    def bind(self, implementation, case):
        def call(tensors):
            weights = list(_weights(tensors).values())
            state = {"hx": (tensors["h_0"], tensors["c_0"])} if "h_0" in tensors else {}
            output, h_n, c_n = implementation(tensors["x"], weights, lengths=tensors.get("lengths"), **state)
            return {"output": output, "h_n": h_n, "c_n": c_n}

        return call

    def registered_arguments(self, tensors, case):
        return [tensors["x"], tensors.get("lengths"), list(_weights(tensors).values()), 0.0, True]

    def exact(self, tensors, case, found):
        return self.bind(reference_bilstm, case)(tensors)

    def plain(self, tensors, case, found):
        """`torch.nn.LSTM` on a packed sequence of the samples that have frames."""
        x, (B, T, D, H, layers) = tensors["x"], (case.recipe[key] for key in ("B", "T", "D", "H", "layers"))
        output = x.new_zeros(B, T, 2 * H)
        h_0, c_0 = (tensors.get(name, x.new_zeros(2 * layers, B, H)) for name in ("h_0", "c_0"))
        lengths = case.masks.get("lengths", torch.full((B,), T))
        rows = lengths.nonzero()[:, 0]
        if len(rows) == 0:
            return {"output": output, "h_n": h_0, "c_n": c_0}
        lengths, rows = lengths[rows], rows.to(x.device)
        packed = pack_padded_sequence(x[rows], lengths, batch_first=True, enforce_sorted=False)
        lstm = torch_lstm(D, H, layers, device="meta")
        packed, (h_n, c_n) = torch.func.functional_call(
            lstm, _weights(tensors), (packed, (h_0[:, rows], c_0[:, rows]))
        )
        unpacked, _ = pad_packed_sequence(packed, batch_first=True, total_length=T)
        return {
            "output": output.index_copy(0, rows, unpacked),
            "h_n": h_0.index_copy(1, rows, h_n),
            "c_n": c_0.index_copy(1, rows, c_n),
        }


OP = BiLSTM()
