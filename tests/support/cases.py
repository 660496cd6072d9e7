"""One call of an op, and the random data that it is built from."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "misaligned", "gapped", "transposed")
MASKS = ("holes", "lengths", None)
MASK_DTYPES = (torch.bool, torch.uint8, torch.int64, torch.float32, torch.float16)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


@dataclass
class Case:
    """`OP.case(**case.recipe)` builds it again."""

    op: Any
    recipe: dict
    inputs: dict  # float tensors on the CPU, by name
    masks: dict  # boolean masks, and lengths
    options: dict = field(default_factory=dict)
    real: dict = field(default_factory=dict)  # which rows of an input or output are not padding

    @property
    def dtype(self):
        return self.recipe["dtype"]

    @property
    def needs(self):
        """The inputs that need gradients."""
        if not self.op.differentiable:
            return []
        return [name for name in self.inputs if self.recipe["needs"] is None or name in self.recipe["needs"]]

    def uses(self, output):
        return self.recipe["uses"] is None or output in self.recipe["uses"]

    def padded(self, name, tensor, value):
        """`tensor`, with `value` in the padding of the input or output `name`."""
        real = self.real.get(name)
        if real is None:
            return tensor
        real = real.to(tensor.device).reshape(*real.shape, *[1] * (tensor.ndim - real.ndim))
        return tensor.masked_fill(~real, value)

    def upstream(self, name, output):
        """The gradient that arrives at an output, exact in the case's dtype."""
        gradient = Random(self.recipe, name).normal(*output.shape).to(output.dtype)
        return gradient.to(output.device) * self.op.upstream_scale(self, name)

    def __repr__(self):
        return f"OP.case({', '.join(f'{key}={value!r}' for key, value in self.recipe.items())})"


class Random:
    """`seed` decides everything; `draw` gives other values under the same masks."""

    def __init__(self, recipe, purpose=""):
        self.dtype = recipe["dtype"]
        self.structure = _generator(recipe["seed"], purpose)
        self.values = _generator(recipe["seed"], purpose, recipe["draw"])

    def normal(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.values) * scale).to(self.dtype)

    def weight(self, rows, *columns):
        """A matrix that keeps its input's scale."""
        return self.normal(rows, *columns, scale=max(torch.Size(columns).numel(), 1) ** -0.5)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.values)

    def lengths(self, batch, size):
        """In any order. From three samples up, one is full and one is empty."""
        lengths = torch.randint(min(1, size), size + 1, (batch,), generator=self.structure)
        if batch >= 3:
            lengths[:2] = torch.tensor([size, 0])
        return lengths[torch.randperm(batch, generator=self.structure)]

    def mask(self, kind, batch, size):
        if kind is None:
            return None
        if kind in ("full", "empty"):
            return torch.full((batch, size), kind == "full")
        positions = torch.arange(size)
        mask = positions < self.lengths(batch, size)[:, None]
        if kind == "holes":
            mask &= torch.rand(batch, size, generator=self.structure) < 0.8
            # A long hole, which may cover whole tiles or the first frames.
            first = torch.randint(-size // 4, size + 1, (batch, 1), generator=self.structure)
            mask &= (positions < first) | (positions >= first + size // 2)
        return mask


def present(**tensors):
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def lay_out(tensor, layout):
    """A copy with the same values and other strides. What lies around them is junk."""
    if layout == "contiguous" or tensor.ndim == 0:
        return tensor.clone(memory_format=torch.contiguous_format)
    if layout == "transposed":
        axes = list(range(tensor.ndim))[::-1]
        return tensor.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)
    step = {"misaligned": 1, "gapped": 2}[layout]
    count = tensor.numel() * step
    storage = tensor.new_full((count + 64,), junk(tensor.dtype))
    return storage[1 : 1 + count : step].view(tensor.shape).copy_(tensor)


def junk(dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return True if dtype == torch.bool else torch.iinfo(dtype).max // 3


def _generator(*key):
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
