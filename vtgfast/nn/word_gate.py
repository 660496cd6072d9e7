import torch
from torch import Tensor

from vtgfast.ops import checks
from vtgfast.ops.word_gate import word_gate


class WordGate(torch.nn.Module):
    """`word_gate` with its weights, which start as those of `torch.nn.Linear` do."""

    def __init__(self, frame_size: int, word_size: int | None = None, *, gate_bias: bool = True) -> None:
        super().__init__()
        frame_size = checks.at_least_one("frame_size", frame_size)
        word_size = frame_size if word_size is None else checks.at_least_one("word_size", word_size)
        self.frame = torch.nn.Linear(frame_size, frame_size)
        self.word = torch.nn.Linear(word_size, frame_size, bias=False)
        self.score = torch.nn.Linear(frame_size, 1, bias=False)
        self.gate = torch.nn.Linear(word_size, frame_size, bias=gate_bias)

    def forward(
        self, frames: Tensor, words: Tensor, frame_mask: Tensor | None = None, word_mask: Tensor | None = None
    ) -> Tensor:
        return word_gate(frames, words, *self._weights(), frame_mask=frame_mask, word_mask=word_mask)

    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        frame, gate = self.frame, self.gate
        return frame.weight, self.word.weight, frame.bias, self.score.weight.view(-1), gate.weight, gate.bias
