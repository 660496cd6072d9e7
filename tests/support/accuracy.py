"""The error rule: twice plain PyTorch's RMS error in that dtype, plus a share of the result's own RMS."""

from typing import NamedTuple

import torch

SHARE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_ZERO = 1e-12  # what float64 leaves of an exact 0


class Errors(NamedTuple):
    """RMS figures of one output or gradient."""

    found: float  # the back end's error
    plain: float  # plain PyTorch's error
    size: float  # the exact result
    elements: int

    def allowed(self, dtype, zero_floor):
        # A share of 0 would forbid terms that cancel only to within rounding.
        return 2 * self.plain + (zero_floor if self.size < _ZERO else SHARE[dtype] * self.size)

    def explain(self, name, dtype, zero_floor):
        return (
            f"{name}: RMS error {self.found:.3g}, allowed {self.allowed(dtype, zero_floor):.3g} "
            f"(plain PyTorch's error {self.plain:.3g}, exact RMS {self.size:.3g})"
        )


def rms(tensor):
    return tensor.double().square().mean().sqrt().item() if tensor.numel() else 0.0


def errors(found, plain, exact):
    # Where plain PyTorch overflows, it earns the back end no allowance.
    plain_error = (plain.double() - exact).nan_to_num(0, 0, 0)
    return Errors(rms(found.double() - exact), rms(plain_error), rms(exact), exact.numel())


def pooled(samples):
    """The figures of several draws taken as one tensor."""
    found, plain, size = (rms(torch.tensor([s[i] for s in samples], dtype=torch.float64)) for i in range(3))
    return Errors(found, plain, size, sum(sample.elements for sample in samples))
