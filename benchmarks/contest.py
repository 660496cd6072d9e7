"""Checks that an op and its rivals agree, then times them in turns."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vtgfast.ops import native

Call = Callable[[], Sequence[Tensor]]

SECONDS_PER_CONTEST = 2.0
# A rival this many times slower than the best one is timed only in the trial.
OUT_OF_REACH = 2.0


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    rivals: dict[str, float]
    operations: float | None  # in the matrix products that the answer needs, over real positions
    peak: float  # the machine's, in operations a second, just after the race

    @property
    def best_rival(self) -> str:
        return min(self.rivals, key=self.rivals.__getitem__)

    @property
    def ratio(self) -> float:
        return self.rivals[self.best_rival] / self.seconds


def as_call(
    function: Callable[[], Tensor | Sequence[Tensor]],
    leaves: Sequence[Tensor],
    upstream: Tensor | Sequence[Tensor] | None,
) -> Call:
    """Inference; or with `upstream`, a forward and backward pass that also returns the leaves' gradients."""

    def call() -> Sequence[Tensor]:
        with torch.set_grad_enabled(upstream is not None):
            result = function()
        outputs = [result] if isinstance(result, Tensor) else result
        if upstream is None:
            return outputs
        return [*outputs, *torch.autograd.grad([x for x in outputs if x.requires_grad], leaves, upstream)]

    return call


def half_full_or_more(batch: int, length: int) -> Tensor:
    """A mask of shuffled lengths, spread evenly from half of `length` to all of it."""
    lengths = torch.linspace(length // 2, length, batch).round()
    return torch.arange(length) < lengths[torch.randperm(batch), None]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled for exactly the shapes that it will meet."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def check_agreement(ours: Call, rivals: Mapping[str, Call]) -> None:
    expected = ours()
    for name, rival in rivals.items():
        for place, (mine, theirs) in enumerate(zip(expected, rival(), strict=True)):
            assert mine.shape == theirs.shape, f"{name} gives result {place} another shape"
            if mine.is_floating_point():
                error = (mine.double() - theirs).norm() / theirs.double().norm()
                assert error < 1e-4, f"{name} differs in result {place} by {error:.1e}"
            else:
                assert torch.equal(mine, theirs), f"{name} differs in result {place}"


def race(benchmark: Any, ours: Call, rivals: Mapping[str, Call]) -> tuple[float, dict[str, float]]:
    """Median seconds of ours and of each rival. Every round times each once, so all meet the same noise."""
    trial = {name: min(_seconds(rival) for _ in range(3)) for name, rival in rivals.items()}
    own_trial = min(_seconds(ours) for _ in range(3))
    close = [name for name in rivals if trial[name] < OUT_OF_REACH * min(trial.values())]
    # A short call would mostly measure the caches that the one before it left cold.
    warm_ups = 4 if own_trial < 2e-3 else 0
    per_round = (warm_ups + 1) * (own_trial + sum(trial[name] for name in close))
    times: dict[str, list[float]] = {name: [] for name in close}

    def before_ours() -> None:
        for name in close:
            for _ in range(warm_ups):
                rivals[name]()
            times[name].append(_seconds(rivals[name]))
        for _ in range(warm_ups):
            ours()

    benchmark.pedantic(ours, setup=before_ours, rounds=max(9, min(300, int(SECONDS_PER_CONTEST / per_round))))
    medians = {name: statistics.median(found) for name, found in times.items()}
    return benchmark.stats.stats.median, trial | medians


def multiply_add_peak() -> float:
    """Float32 operations a second, on PyTorch's threads, with nothing but registers to feed them."""
    best = 0.0
    for _ in range(10):
        began = time.perf_counter()
        operations = native.module().cpu.multiply_add_burst(3_000_000, torch.get_num_threads())
        best = max(best, operations / (time.perf_counter() - began))
    return best


def _seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
