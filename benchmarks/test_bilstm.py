"""The rivals are all eager: torch.compile does not trace `torch.nn.LSTM`, which is oneDNN already."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import vtgfast
from benchmarks.contest import as_call

SHAPES = {
    "paper": (32, 32, 128, 512, 256),
    "unpadded": (32, 128, 128, 512, 256),
    "charades": (32, 20, 40, 512, 256),
    "narrow": (32, 20, 40, 128, 64),
    "query": (32, 4, 10, 300, 256),
    "pair": (2, 96, 128, 512, 256),
    "single": (1, 30, 30, 512, 256),
    "single-narrow": (1, 30, 30, 128, 64),
}


def packed(lstm, x, lengths):
    output, _ = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True)[0]


def two_one_way(ahead, back, x, lengths):
    """Reversing each sample's real frames keeps the padding at the end, where it harms nothing."""
    batch, frames, _ = x.shape
    time = torch.arange(frames)
    real = time < lengths[:, None]
    mirror = (
        torch.where(real, lengths[:, None] - 1 - time, time) + frames * torch.arange(batch)[:, None]
    ).view(-1)

    def mirrored(rows):
        return rows.flatten(0, 1).index_select(0, mirror).view(batch, frames, -1)

    return torch.cat([ahead(x)[0], mirrored(back(mirrored(x))[0])], -1) * real[..., None]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_bilstm(contest, shape, backward):
    B, shortest, T, D, H = SHAPES[shape]
    ours = vtgfast.nn.BiLSTM(D, H)
    both = torch.nn.LSTM(D, H, batch_first=True, bidirectional=True)
    ahead, back = (torch.nn.LSTM(D, H, batch_first=True) for _ in range(2))
    both.load_state_dict(ours.state_dict())
    ahead.load_state_dict({key: ours.state_dict()[key] for key in ahead.state_dict()})
    back.load_state_dict({key: ours.state_dict()[f"{key}_reverse"] for key in back.state_dict()})

    x = torch.randn(B, T, D, requires_grad=True)
    lengths = torch.linspace(shortest, T, B).round().long()[torch.randperm(B)]
    upstream = torch.randn(B, T, 2 * H) if backward else None

    def call(function, *modules):
        leaves = [x, *(weight for module in modules for weight in module.parameters())]
        return as_call(function, leaves, upstream)

    rivals = {
        "packed": call(lambda: packed(both, x, lengths), both),
        "two padded one-way LSTMs": call(lambda: two_one_way(ahead, back, x, lengths), ahead, back),
    }
    if shortest == T:
        rivals["one bidirectional LSTM"] = call(lambda: both(x)[0], both)
    span = T if shortest == T else f"{shortest} to {T}"
    name = f"BiLSTM B {B}, T {span}, {D} in, {H} hidden{', with backward' * backward}"
    operations = 2 * 8 * H * (D + H) * int(lengths.sum()) * (3 if backward else 1)
    contest(name, call(lambda: ours(x, lengths)[0], ours), rivals, operations)
