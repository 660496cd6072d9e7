"""What a benchmark case is made of, and the synthetic data that cases draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Form:
    """One way to compute an op from a workload's inputs, and the ways it can be run."""

    function: Function
    eager: bool = True
    compiled: bool = True
    capturable: bool = True


@dataclass(frozen=True)
class Workload:
    """An op at one shape. Every function takes `inputs` and returns the same outputs."""

    inputs: Sequence[Tensor]
    exact: Function  # run in float64
    ours: Function  # run on each back end
    rivals: dict[str, Form]  # the first, run eagerly, is the "plain PyTorch" that errors are held to
    own_forms: dict[str, Function] = field(default_factory=dict)  # timed in place of the back ends
    loss_scale: float = 1.0  # upstream gradient of scalar outputs, to keep float16 from underflowing
    judged: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple  # the outputs, in comparable form


class Draw:
    """Seeded synthetic tensors."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device, generator=self._generator) * scale).to(self.dtype)

    def weight(self, *shape: int) -> Tensor:
        """A weight that keeps unit scale."""
        return self.normal(*shape, scale=torch.Size(shape[1:]).numel() ** -0.5)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, device=self.device, generator=self._generator)

    def lengths(self, batch: int, longest: int, least_share: float = 0.9) -> Tensor:
        """By default nearly full, so that skipping the padding is not what wins."""
        lengths = self.integers(int(longest * least_share), longest + 1, batch)
        lengths[0] = longest
        return lengths

    def mask(self, batch: int, longest: int) -> Tensor:
        return torch.arange(longest, device=self.device) < self.lengths(batch, longest)[:, None]
