"""The temporal order discriminator: is this video the original or the shuffled copy?"""

import torch
from torch import Tensor

DROPOUT = 0.5


class OrderDiscriminator(torch.nn.Module):
    """The form "pairs" is that of the paper's code, and "mlp" that of its text."""

    def __init__(self, width: int, form: str) -> None:
        super().__init__()
        self.pairs = form == "pairs"
        sizes = (2 * width, width, 3 * width) if self.pairs else (3 * width, 2 * width, 2 * width)
        self.hidden, self.output = torch.nn.Linear(sizes[0], sizes[1]), torch.nn.Linear(sizes[2], 2)
        self.dropout = torch.nn.Dropout(DROPOUT)

    def forward(self, frames: Tensor, moments: Tensor, valid: Tensor) -> Tensor:
        """Logits of original and shuffled, [B, 2]. Shapes: frames [B, T, D]; moments [B, 2]; valid [B, T]."""
        time = torch.arange(frames.shape[1], device=frames.device)
        first, last = moments[:, :1].floor(), moments[:, 1:].ceil() - 1
        # The three ranges share their boundary frames.
        ranges = torch.stack([time <= first, (time >= first) & (time <= last), (time >= last) & valid], 1)
        weights = ranges / (ranges.sum(2, keepdim=True) + 1e-6)
        means = weights.to(frames.dtype) @ frames
        if self.pairs:
            neighbours = torch.cat([means[:, :2], means[:, 1:]], 2)  # [before ; moment], [moment ; after]
            summary = torch.cat([means[:, 1], self.hidden(neighbours).relu().flatten(1)], 1)
        else:
            summary = self.hidden(means.flatten(1)).relu()
        return self.output(self.dropout(summary))
