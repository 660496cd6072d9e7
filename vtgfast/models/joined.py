"""A linear layer on [frame ; sentence], without building that tensor."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.nn.layers import is_plain_linear


def joined_linear(
    layer: torch.nn.Linear, frames: Tensor, sentence: Tensor, gate: Tensor | None = None
) -> Tensor:
    """`layer(gate * [frame ; sentence])`. Shapes: frames [B, T, D]; sentence [B, D]; gate [B, T]."""
    if not is_plain_linear(layer, True):
        joined = torch.cat([frames, sentence[:, None].expand_as(frames)], 2)
        return layer(joined if gate is None else gate[:, :, None] * joined)
    # The sentence is the same for every frame, so its half of the product is done once.
    for_frames, for_sentence = layer.weight.chunk(2, 1)
    if gate is None:
        return F.linear(frames, for_frames) + F.linear(sentence, for_sentence, layer.bias)[:, None]
    product = F.linear(frames, for_frames) + F.linear(sentence, for_sentence)[:, None]
    return torch.addcmul(layer.bias, gate[:, :, None], product)
