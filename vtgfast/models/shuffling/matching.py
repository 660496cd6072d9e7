"""Cross-modal semantic matching: a logit for each frame, and the two losses on it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.models.backbone import NEVER
from vtgfast.models.joined import joined_linear
from vtgfast.nn.layers import is_plain_linear
from vtgfast.ops.checks import is_readable
from vtgfast.reference.common import widen

SLACK = 1e-4  # the paper's code adds this to counts and to probabilities


class Matching(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = torch.nn.Linear(2 * width, 2 * width), torch.nn.Linear(2 * width, 1)

    def forward(self, frames: Tensor, sentence: Tensor, lengths: Tensor | None) -> Tensor:
        """Float32 logits [B, T], meaningless past `lengths`. Shapes: frames [B, T, D]; sentence [B, D]."""
        B, T, _ = frames.shape
        # A CPU pays for every row, so it skips the padding. A GPU would only gain launches, and a
        # compiler needs sizes that do not depend on the values.
        rows = (
            None
            if lengths is None
            or not (frames.is_cpu and is_readable(lengths) and is_plain_linear(self.hidden, True))
            else np.flatnonzero(np.arange(T) < lengths.numpy()[:, None])
        )
        if rows is None or len(rows) == B * T:
            return self._logits(joined_linear(self.hidden, frames, sentence))
        real = torch.from_numpy(rows)
        for_frames, for_sentence = self.hidden.weight.chunk(2, 1)
        hidden = F.linear(sentence, for_sentence, self.hidden.bias).index_select(0, real // T)
        hidden.addmm_(
            frames.flatten(0, 1).index_select(0, real).to(hidden.dtype), for_frames.T.to(hidden.dtype)
        )
        logits = self._logits(hidden)
        return logits.new_zeros(B * T).index_copy_(0, real, logits).view(B, T)

    def _logits(self, hidden: Tensor) -> Tensor:
        dtype = self.output.weight.dtype if is_plain_linear(self.output) else widen(hidden).dtype
        with torch.autocast(hidden.device.type, enabled=False):
            return self.output(hidden.relu_().to(dtype)).squeeze(-1)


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
