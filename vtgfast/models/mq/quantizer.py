"""The codebook in the model: what it passes on, and how much of it is used."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.models.mq.options import CodebookOptions
from vtgfast.nn import Codebook
from vtgfast.reference.results import Assignment


class Quantizer(torch.nn.Module):
    counts: Tensor  # how often training has chosen each code since `take_usage`

    def __init__(self, width: int, options: CodebookOptions) -> None:
        super().__init__()
        self.options = options
        self.codebook = Codebook(
            options.codes,
            width,
            projector=options.projector,
            dynamic=options.dynamic,
            straight_through=options.output in ("hard", "modulated"),
        )
        self.modulation = torch.nn.Linear(width, 2 * width) if options.output == "modulated" else None
        self.register_buffer("counts", torch.zeros(options.codes, dtype=torch.int64), persistent=False)

    def reset_parameters(self) -> None:
        self.counts.zero_()

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Assignment]:
        """What goes on in place of `x`, which is [B, T, D] or [B, T, tokens, D]."""
        z, real = x.float().flatten(1, -2), mask[:, :, None].expand(-1, -1, x[0, 0].numel() // x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            found = self.codebook(z, real.flatten(1))
            if self.training:
                self.counts += found.counts
            if self.options.output == "hard":
                z = found.quantized
            elif self.options.output == "softmax":
                z = self.codebook.mix(z, real.flatten(1), temperature=self.options.temperature)
            elif self.modulation is not None:
                scale, bias = self.modulation(found.quantized).chunk(2, 2)
                z = scale * F.layer_norm(z, z.shape[2:]) + bias
        return z.reshape(x.shape), found

    def take_usage(self) -> int:
        """The number of codes that training has chosen since the last call."""
        used = int(self.counts.count_nonzero())
        self.counts.zero_()
        return used
