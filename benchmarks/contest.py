"""Checks that an op and its rivals agree, then times them in turns."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from vtgfast.ops.cpu import instruction_set

Call = Callable[[], Sequence[Tensor]]

SECONDS_PER_CONTEST = 2.0
# A rival this many times slower than the best one is timed only in the trial.
OUT_OF_REACH = 1.5
LIBRARIES = ("ONNX Runtime", "faiss", "vector-quantize-pytorch")  # every other rival is PyTorch


@dataclass(frozen=True)
class Job:
    name: str
    shape: str
    backward: bool = False
    operations: float = 0  # in the matrix products that the answer needs, over real positions
    bytes_read: float = 0  # where that, and not arithmetic, is the ceiling
    headline: str = ""  # its label in the plot, if it is there
    dtype: torch.dtype = torch.float32  # in bfloat16, a job has neither a ceiling nor a place in the plot


@dataclass(frozen=True)
class Result:
    job: Job
    seconds: float
    rivals: dict[str, float]
    shown: dict[str, float]  # the seconds of forms that are no rivals
    peak: float  # the machine's, in operations a second, just after the race
    megabytes: dict[str, float]


def cases(shapes: Iterable[str]) -> pytest.MarkDecorator:
    """Gives a test its `shape`, `backward` and `dtype`: every shape in float32, and "paper" in bfloat16."""
    lacking = instruction_set() not in ("avx512_bf16", "amx")
    skip = pytest.mark.skipif(lacking, reason="needs bfloat16 products: avx512_bf16 or amx")
    kinds = [(shape, torch.float32, shape, ()) for shape in shapes]
    return pytest.mark.parametrize(
        ("shape", "backward", "dtype"),
        [
            pytest.param(shape, backward, dtype, id=f"{name}-{passes}", marks=marks)
            for shape, dtype, name, marks in (*kinds, ("paper", torch.bfloat16, "paper-bfloat16", (skip,)))
            for backward, passes in ((False, "forward"), (True, "backward"))
        ],
    )


def as_call(
    function: Callable[[], Tensor | Sequence[Tensor]],
    leaves: Sequence[Tensor],
    upstream: Tensor | Sequence[Tensor] | None,
    dtype: torch.dtype = torch.float32,
) -> Call:
    """Inference; or with `upstream`, a forward and backward pass that also returns the leaves' gradients."""
    if dtype != torch.float32:
        # Entered anew by each call, as by each step: autocast keeps its copies of the weights until it ends.
        function = torch.autocast("cpu", dtype)(function)

    def call() -> Sequence[Tensor]:
        with torch.set_grad_enabled(upstream is not None):
            result = function()
        outputs = [result] if isinstance(result, Tensor) else result
        if upstream is None:
            return outputs
        return [*outputs, *torch.autograd.grad([x for x in outputs if x.requires_grad], leaves, upstream)]

    return call


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled for exactly the shapes that it will meet."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def fastest(*calls: Call) -> Call:
    """The quickest of one library's forms, which differs by machine and shape."""
    return min(calls, key=lambda call: min(_seconds(call) for _ in range(3)))


def check_agreement(ours: Call, rivals: Mapping[str, Call], tolerance: float = 1e-4) -> None:
    expected = ours()
    in_bfloat16 = any(x.dtype == torch.bfloat16 for x in expected)
    for name, rival in rivals.items():
        for place, (mine, theirs) in enumerate(zip(expected, rival(), strict=True)):
            assert mine.shape == theirs.shape, f"{name} gives result {place} another shape"
            if mine.is_floating_point():
                error = (mine.double() - theirs).norm() / theirs.double().norm()
                # ONNX Runtime takes the mean of millions of values in one float32 sum.
                allowed = 10 * tolerance if name in LIBRARIES and mine.dim() == 0 else tolerance
                if in_bfloat16:
                    # Eager LayerNorm sums its weights' gradients in bfloat16, which puts them up to 8% off.
                    allowed = 0.12 if mine.dim() == 1 else 0.03
                assert error < allowed, f"{name} differs in result {place} by {error:.1e}"
            else:
                assert torch.equal(mine, theirs), f"{name} differs in result {place}"


def race(
    benchmark: Any, ours: Call, rivals: Mapping[str, Call], shown: Mapping[str, Call]
) -> tuple[float, dict[str, float]]:
    """Median seconds of ours and of the others. Every round times each once, so all meet the same noise."""
    calls = {**rivals, **shown}
    trial = {name: min(_seconds(call) for _ in range(3)) for name, call in calls.items()}
    own_trial = min(_seconds(ours) for _ in range(3))
    # By library, so that a quick ONNX Runtime cannot keep PyTorch's best from the rounds.
    best = min(trial[name] for name in rivals if name not in LIBRARIES)
    close = [name for name in rivals if trial[name] < OUT_OF_REACH * best]
    # A short call would mostly measure the caches and the spinning threads that the one before it left.
    warm_ups = 4 if own_trial < 2e-3 else 1 if own_trial < 0.05 else 0
    per_round = (warm_ups + 1) * (own_trial + sum(trial[name] for name in close))
    times: dict[str, list[float]] = {name: [] for name in close}

    def before_ours() -> None:
        for name in close:
            for _ in range(warm_ups):
                rivals[name]()
            times[name].append(_seconds(rivals[name]))
        for _ in range(warm_ups):
            ours()

    benchmark.pedantic(ours, setup=before_ours, rounds=max(7, min(300, int(SECONDS_PER_CONTEST / per_round))))
    medians = {name: statistics.median(found) for name, found in times.items()}
    return benchmark.stats.stats.median, trial | medians


def _seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
