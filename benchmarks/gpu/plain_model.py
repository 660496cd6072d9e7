"""A model's copy in the fastest plain PyTorch for a GPU, with no op of ours."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import plain, plain_models
from vtgfast import Assignment, nn
from vtgfast.models import Model
from vtgfast.models.mq.adapter import Adapter
from vtgfast.models.mq.head import Head
from vtgfast.models.mq.temporal import TemporalLayer
from vtgfast.reference.bilstm import gather_frames


class TwoOneWayLSTMs(torch.nn.Module):
    """cuDNN on padded rows, with each row's real frames reversed. Packing is several times slower."""

    def __init__(self, ours: nn.BiLSTM) -> None:
        super().__init__()
        self.dropout, self.lstms, weights = ours.dropout, torch.nn.ModuleList(), list(ours.parameters())
        for first in range(0, len(weights), 4):
            lstm = torch.nn.LSTM(weights[first].shape[1], ours.hidden_size, batch_first=True)
            lstm.load_state_dict(dict(zip(lstm.state_dict(), weights[first : first + 4], strict=True)))
            self.lstms.append(lstm)

    def forward(self, x: Tensor, lengths: Tensor, source: Tensor | None = None) -> tuple[Tensor, Any]:
        x = x if source is None else gather_frames(x, source)
        time = torch.arange(x.shape[1], device=x.device)
        real = time < lengths[:, None]
        mirror = torch.where(real, lengths[:, None] - 1 - time, time)[..., None]
        for layer in range(len(self.lstms) // 2):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            ahead = self.lstms[2 * layer](x)[0]
            back = self.lstms[2 * layer + 1](x.take_along_dim(mirror, 1))[0].take_along_dim(mirror, 1)
            x = torch.cat([ahead, back], 2) * real[..., None]
        # The models read only the top layer's last states.
        return x, (torch.stack([ahead.take_along_dim(mirror[:, :1], 1)[:, 0], back[:, 0]]), None)


def plain_copy(model: Model) -> Model:
    """It wants a batch's lengths on the batch's device."""
    model = copy.deepcopy(model)
    module: Any
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.BiLSTM):
                setattr(module, name, TwoOneWayLSTMs(child))
        if isinstance(module, nn.WordGate):
            module.forward = partial(
                plain_models.word_gate, module, partial(plain.word_gate, plain.all_pairs)
            )
        elif isinstance(module, nn.Codebook):
            module.forward = partial(_codebook, module)
        elif isinstance(module, nn.ConvPyramid):
            module.forward = partial(plain_models.pyramid, module)
        elif isinstance(module, Adapter):
            module.map_video = module.map_video_unfused
        elif isinstance(module, TemporalLayer | Head):
            module.forward = module.forward_unfused
    return model


def _codebook(module: Any, z: Tensor, mask: Tensor) -> Assignment:
    projection = module.codebook, module.projector.weight, module.projector.bias
    return Assignment(*plain.codebook_assign(F.linear, z, *projection, mask))
