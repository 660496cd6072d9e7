"""Running a case, forward and backward, under hostile conditions."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from tests.support.cases import junk, lay_out


class Results(NamedTuple):
    outputs: dict
    gradients: dict

    def named(self):
        return self.outputs | {f"gradient of {name}": value for name, value in self.gradients.items()}


@contextlib.contextmanager
def poisoned_buffers():
    """Fill what `torch.empty` and its kin return with junk, so that an element never written shows."""

    def poisoning(allocate):
        def allocate_junk(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            tensor.detach().fill_(junk(tensor.dtype))
            return tensor

        return allocate_junk

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (torch, "empty"),
            (torch, "empty_like"),
            (torch, "empty_strided"),
            (torch.Tensor, "new_empty"),
        ):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


def arguments(case, device, dtype=None):
    """The case's tensors as a caller might hold them: junk in the padding, odd strides, any mask dtype."""
    recipe, tensors = case.recipe, {}
    for name, value in case.inputs.items():
        value = case.padded(name, value, recipe["padding"]).to(device, dtype or value.dtype)
        tensors[name] = lay_out(value, recipe["layout"]).requires_grad_(name in case.needs)
    for name, value in case.masks.items():
        value = value.to(recipe["mask_dtype"]) if value.dtype == torch.bool else value
        tensors[name] = lay_out(value.to(device), recipe["layout"])
    return tensors


def upstream_gradients(case, outputs):
    padding, layout = case.recipe["padding"], case.recipe["layout"]
    return {
        name: lay_out(case.padded(name, case.upstream(name, output), padding), layout)
        for name, output in outputs.items()
        if case.needs and output.is_floating_point() and case.uses(name)
    }


def gradients(case, tensors, outputs, upstream, retain_graph=False):
    """The gradient of each input that needs one. No gradient counts as zeros."""
    leaves = [tensors[name] for name in case.needs]
    used = [name for name in upstream if outputs[name].requires_grad]
    found = [None] * len(leaves)
    if used and leaves:
        found = torch.autograd.grad(
            [outputs[name] for name in used],
            leaves,
            [upstream[name] for name in used],
            allow_unused=True,
            retain_graph=retain_graph,
        )
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for name, leaf, gradient in zip(case.needs, leaves, found, strict=True)
    }


def run(function, case, device, *, dtype=None, poison=True):
    """Both passes of `function(tensors) -> outputs`, which must leave all that it is given unchanged."""
    buffers = poisoned_buffers if poison else contextlib.nullcontext
    tensors = arguments(case, device, dtype)
    with _unchanged(tensors):
        with buffers():
            outputs = function(tensors)
        upstream = upstream_gradients(case, outputs)
        with _unchanged(upstream), buffers():
            found = gradients(case, tensors, outputs, upstream)
    return Results(detached(outputs), found)


def run_clean(function, case, device, dtype):
    """Both passes with zeros in all padding: how the yardsticks are run."""
    tensors = {
        name: case.padded(name, value, 0).to(device, dtype, copy=True).requires_grad_(name in case.needs)
        for name, value in case.inputs.items()
    }
    tensors |= {name: value.to(device) for name, value in case.masks.items()}
    # Without cuDNN, whose TF32 would make float32 a lax yardstick.
    with torch.backends.cudnn.flags(enabled=False):
        outputs = function(tensors)
        upstream = {
            name: case.padded(name, case.upstream(name, output), 0)
            for name, output in outputs.items()
            if output.requires_grad and case.uses(name)
        }
        return Results(detached(outputs), gradients(case, tensors, outputs, upstream))


def detached(tensors):
    return {name: tensor.detach() for name, tensor in tensors.items()}


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(_bytes(a), _bytes(b))


def _bytes(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)


@contextlib.contextmanager
def _unchanged(tensors):
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    yield
    for name, tensor in tensors.items():
        assert same_bits(tensor, before[name]), f"the op wrote to the tensor given for {name}"
