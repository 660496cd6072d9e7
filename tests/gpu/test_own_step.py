"""The manual's lines for capturing one's own step."""

import copy

import pytest
import torch

import vtgfast
from tests.docs.pages import ROOT, blocks


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gate = vtgfast.nn.BiLSTM(32, 16), vtgfast.nn.WordGate(32)

    def forward(self, frames, lengths, words):
        return (self.gate(self.lstm(frames, lengths)[0], words).float() - frames).square().mean()


@pytest.mark.gpu
def test_the_replays_train_as_eager_steps_do():
    torch.manual_seed(0)
    batches = [(torch.randn(4, 9, 32), torch.randint(1, 10, (4,)), torch.randn(4, 5, 32)) for _ in range(9)]
    eager = copy.deepcopy(model := Model().cuda())
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    (block,) = (block for block in blocks(ROOT / "docs/ops.md") if "CUDAGraph" in block.text)
    exec(
        block.compiled(), {"torch": torch, "model": model, "first_batch": batches[0], "batches": batches[1:]}
    )
    optimizer = torch.optim.Adam(eager.parameters(), 1e-3)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = eager(*(x.cuda() for x in batch))
        loss.backward()
        optimizer.step()
    ours, theirs = (torch.nn.utils.parameters_to_vector(one.parameters()) for one in (model, eager))
    assert (ours - theirs).norm() < 0.1 * (theirs - start).norm()
