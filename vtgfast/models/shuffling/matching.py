"""Cross-modal semantic matching: a logit for each frame, and the two losses on it."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.models.backbone import NEVER
from vtgfast.models.joined import joined_linear

SLACK = 1e-4  # the paper's code adds this to counts and to probabilities


class Matching(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = torch.nn.Linear(2 * width, 2 * width), torch.nn.Linear(2 * width, 1)

    def forward(self, frames: Tensor, sentence: Tensor) -> Tensor:
        """Shapes: frames [B, T, D]; sentence [B, D]; the logits [B, T], in float32."""
        hidden = joined_linear(self.hidden, frames, sentence).relu_()
        with torch.autocast(frames.device.type, enabled=False):
            return self.output(hidden.to(self.output.weight.dtype))[:, :, 0]


def intra_loss(logits: Tensor, inside: Tensor, valid: Tensor) -> Tensor:
    """Does the logit tell the moment's frames from the rest? A mean over the batch's `valid` frames."""
    errors = F.binary_cross_entropy_with_logits(logits, inside.to(logits.dtype), reduction="none")
    return torch.where(valid, errors, 0).sum() / (valid.sum() + SLACK)


def inter_loss(logits: Tensor, moved_logits: Tensor, inside: Tensor, released: bool) -> Tensor:
    """Do the moment's frames score alike in both videos? Both logits are in the original's order."""
    both = torch.stack([logits, moved_logits]).masked_fill(~inside, NEVER)
    # The released code divides by the sum + SLACK. One more logit does the same, and cannot overflow.
    here, there = F.pad(both, (0, 1), value=math.log(SLACK) if released else -math.inf).softmax(2)[:, :, :-1]
    return (here * ((here + SLACK) / (there + SLACK)).log()).sum(1).mean()
