"""Runs a workload's pass, and holds the results to a float64 one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.gpu.workload import Draw, Function, Workload

_SLACK = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
_WORST = 0.1  # past this nothing counts, plain PyTorch included


class WrongAnswer(Exception):
    def __init__(self, message: str, worst: float) -> None:
        super().__init__(message)
        self.worst = worst


class Pass:
    """A workload's forward pass, or that and every gradient under a fixed random upstream gradient."""

    def __init__(self, workload: Workload, backward: bool) -> None:
        self.workload, self._backward = workload, backward
        self._inputs = [x.requires_grad_(backward and x.is_floating_point()) for x in workload.inputs]
        self._upstream: list[Tensor] = []

    def __call__(self, function: Function, wide: bool = False) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Outputs and gradients."""
        inputs = [_widen(x) for x in self._inputs] if wide else self._inputs
        with torch.set_grad_enabled(self._backward):
            outputs = list(function(*inputs))
        if not self._backward:
            return outputs, ()
        floats = [y for y in outputs if y.is_floating_point()]
        self._upstream = self._upstream or self._draw_upstream(floats)
        upstream = [g.double() for g in self._upstream] if wide else self._upstream
        gradients = torch.autograd.grad(floats, [x for x in inputs if x.requires_grad], upstream)
        return [y.detach() for y in outputs], gradients

    def _draw_upstream(self, outputs: list[Tensor]) -> list[Tensor]:
        draw = Draw(self._inputs[0].device.type, self._inputs[0].dtype, seed=1)
        scale = torch.tensor(self.workload.loss_scale, dtype=torch.float32, device=draw.device)
        return [draw.normal(*y.shape) if y.dim() else scale for y in outputs]


class Judge:
    """Allows twice plain PyTorch's relative RMS error plus the dtype's slack, and no wrong integer."""

    def __init__(self, run: Pass, dtype: str) -> None:
        self._judged = run.workload.judged
        self._exact = self._named(run(run.workload.exact, wide=True))
        plain = self._errors(run(next(iter(run.workload.rivals.values())).function))
        self._limits = {
            name: min(_WORST, 2 * plain[name] + _SLACK[dtype]) if exact.is_floating_point() else 0.0
            for name, exact in self._exact.items()
        }

    def check(self, results: tuple[Sequence[Tensor], Sequence[Tensor]]) -> float:
        """The largest error, if every one is allowed."""
        errors = self._errors(results)
        wrong = [
            f"{name} is off by {error:.1e} (limit {self._limits[name]:.1e})"
            for name, error in errors.items()
            if not error <= self._limits[name]  # NaN never passes
        ]
        if wrong:
            raise WrongAnswer("; ".join(wrong), max(errors.values()))
        return max(errors.values())

    def _named(self, results: tuple[Sequence[Tensor], Sequence[Tensor]]) -> dict[str, Tensor]:
        outputs, gradients = results
        named = {f"output {i}": y for i, y in enumerate(self._judged(outputs))}
        return named | {f"gradient {i}": g for i, g in enumerate(gradients)}

    def _errors(self, results: tuple[Sequence[Tensor], Sequence[Tensor]]) -> dict[str, float]:
        found = self._named(results)
        return {name: _error(found[name], exact) for name, exact in self._exact.items()}


def _widen(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _error(found: Tensor, exact: Tensor) -> float:
    if found.shape != exact.shape:
        return math.inf
    if not exact.is_floating_point():
        return (found != exact).double().mean().item()
    return ((found.double() - exact).norm() / exact.norm()).item()
