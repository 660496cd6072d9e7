"""What PyTorch's tools do to a layer. Each takes the layer's parent and its name, and scales its result."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


class Adapter(nn.Module):
    """Like PEFT's, it shows the weights of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.factor = base, nn.Parameter(torch.tensor(1.5))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) * self.factor


def adapt(parent, name):
    setattr(parent, name, Adapter(getattr(parent, name)))


def hook(parent, name):
    getattr(parent, name).register_forward_hook(lambda layer, inputs, output: 1.5 * output)


def override(parent, name):
    layer = getattr(parent, name)
    layer.forward = lambda x: 1.5 * type(layer).forward(layer, x)


def prune_then_scale(parent, name):
    """Only the hook brings `weight` up to date."""
    layer = prune.l1_unstructured(getattr(parent, name), "weight", 0)
    _scale(layer.weight_orig, layer.bias)


def parametrise(parent, name):
    layer = parametrizations.weight_norm(getattr(parent, name))
    _scale(layer.parametrizations.weight.original0, layer.bias)


def scale(parent, name):
    """The same result from a plain layer."""
    layer = getattr(parent, name)
    _scale(layer.weight, layer.bias)


def _scale(*weights):
    for weight in weights:
        if weight is not None:
            weight.data.mul_(1.5)


ALTERATIONS = [adapt, hook, override, prune_then_scale, parametrise]


def weighted_layers(model):
    """Their names."""
    return [name for name, x in model.named_modules() if isinstance(x, nn.Linear | nn.Conv1d | nn.LayerNorm)]


def alter(model, path, alteration):
    parent, _, name = path.rpartition(".")
    alteration(model.get_submodule(parent), name)
    return model
