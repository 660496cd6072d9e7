from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.gpu.workload import Draw, Form, Workload
from vtgfast.ops.cudnn.bilstm import bilstm

SHAPES = [{"B": 32, "T": 128, "D": 512, "H": 256, "L": layers} for layers in (1, 2)]
TINY = {"B": 3, "T": 9, "D": 16, "H": 8, "L": 2}


def build(draw: Draw, B: int, T: int, D: int, H: int, L: int) -> Workload:
    x, lengths = draw.normal(B, T, D), draw.lengths(B, T, least_share=0.25)
    host_lengths = lengths.cpu()  # packing wants them there, and is not charged for the copy
    torch.manual_seed(0)
    module = torch.nn.LSTM(D, H, L, batch_first=True, bidirectional=True).to(draw.device, draw.dtype)

    def packed(lstm: Callable[..., Any], x: Tensor) -> list[Tensor]:
        output, state = lstm(pack_padded_sequence(x, host_lengths, batch_first=True, enforce_sorted=False))
        return [pad_packed_sequence(output, batch_first=True, total_length=T)[0], *state]

    def exact(x: Tensor, lengths: Tensor, *weights: Tensor) -> list[Tensor]:
        wide = torch.nn.LSTM(D, H, L, batch_first=True, bidirectional=True, device=x.device, dtype=x.dtype)
        named = dict(zip(dict(wide.named_parameters()), weights, strict=True))
        return packed(lambda rows: torch.func.functional_call(wide, named, (rows,)), x)

    def ours(x: Tensor, lengths: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        return bilstm(x, lengths, weights, H, L, 0.0, True)

    return Workload(
        inputs=[x, lengths, *module.parameters()],
        exact=exact,
        ours=ours,
        rivals={"packed": Form(lambda x, *_: packed(module, x), compiled=False, capturable=False)},
        own_forms={"cudnn": ours},
    )
