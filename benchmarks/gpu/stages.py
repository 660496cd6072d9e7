"""The commands of each stage of the GPU check."""

import functools
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu import readers, tables
from benchmarks.gpu.run_once import KERNEL_PREFIXES
from benchmarks.gpu.steps import Failed, Step

_PYTHON = sys.executable
_RUN_ONCE = (_PYTHON, "-m", "benchmarks.gpu.run_once")
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Skipped(Exception):
    """This machine lacks something that the stage needs."""


@dataclass(frozen=True)
class Context:
    out: Path
    scratch: Path
    gpu: bool

    @property
    def backends(self) -> tuple[str, ...]:
        return ("triton", "cuda") if self.gpu else ("reference",)


@dataclass(frozen=True)
class Stage:
    plan: Callable[[Context], list[Step]]
    seconds: float
    shares_the_gpu: bool = False  # its steps run side by side, and beside those of neighbours that do too


def _build(context: Context) -> list[Step]:
    wanted = "cuda" if context.gpu else "cpu"
    load = f"import sys, vtgfast.ops.backends as b; sys.exit(b.why_missing({wanted!r}))"
    return [
        Step("compile", [_PYTHON, "setup.py", "build_ext", "--inplace"]),
        Step(f"load the {wanted} back end", [_PYTHON, "-c", load]),
    ]


def _tests(context: Context) -> list[Step]:
    command = [_PYTHON, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-rfE", "--durations=10"]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if not context.gpu:
        return [Step("collect", [*command, "--collect-only"], lambda log: log.splitlines()[-1])]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(max(1, min(12, (os.cpu_count() or 1) - 4))), "--dist", "worksteal"]
    return [Step("pytest", command, readers.read_tests, {**_ONE_THREAD, "COLUMNS": "240"})]


def _sanitizer(context: Context) -> list[Step]:
    if not context.gpu:
        return [Step("the ops alone", [*_RUN_ONCE, "reference", "--size", "ragged"])]
    # Libraries probe the driver with calls that are meant to fail; our own launches are checked by the ops.
    tool = [_program("compute-sanitizer"), "--error-exitcode", "1", "--report-api-errors", "no"]
    tool += ["--launch-timeout", "0"]  # importing PyTorch can outlast the default
    tool += [word for prefix in KERNEL_PREFIXES for word in ("--kernel-name", f"kns={prefix}")]
    # With the caching allocator, a stray access would land in a block that the sanitizer counts as ours.
    env = {**_ONE_THREAD, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [
        Step(
            f"{check}, {backend}, {size} shapes",
            [*tool, "--tool", check, *_RUN_ONCE, backend, "--size", size],
            readers.read_sanitizer,
            env,
        )
        for backend in context.backends
        for check, size in (("memcheck", "small"), ("memcheck", "ragged"), ("racecheck", "small"))
    ]


def _train(context: Context) -> list[Step]:
    size = ["--set", "precision=fp16"] + ([] if context.gpu else ["--set", "synthetic.videos=60"])
    steps = []
    for backend in context.backends:
        run, env = context.scratch / f"run-{backend}", {**_ONE_THREAD, "VTGFAST_BACKEND": backend}
        train = [_PYTHON, "-m", "vtgfast.train", "--out", run, "--set", "epochs=3", *size]
        steps.append(Step(f"fp16, {backend}", train, functools.partial(readers.read_training, run), env))
    profile = [_PYTHON, "-m", "vtgfast", "profile", "span", "--out", context.scratch / "trace.json"]
    profile += [] if context.gpu else ["--steps", "1", "--set", "batch_size=4"]
    return [*steps, Step("profile", profile, readers.read_profile, _ONE_THREAD)]


def _bench(context: Context) -> list[Step]:
    report = context.out / "bench.json"
    report.unlink(missing_ok=True)
    command = [_PYTHON, "-m", "benchmarks.gpu.run", "--out", context.out, "--with-backward"]
    command += [] if context.gpu else ["--rehearse", "--compile", "off", "--match", "bwd"]
    return [Step("benchmarks", command, lambda log: tables.summary(json.loads(report.read_bytes())))]


def _epochs(context: Context) -> list[Step]:
    command = [_PYTHON, "-m", "benchmarks.gpu.epochs", "--out", context.out]
    command += (
        [] if context.gpu else ["--rehearse", "--contenders", "vtgfast", "PyTorch", "PyTorch, compiled"]
    )
    return [Step("whole epochs", command, lambda log: log[log.rindex("Whole epochs") :])]


def _ncu(context: Context) -> list[Step]:
    ncu = _gpu_program("ncu", context)
    options = ["--clock-control", "none", "--kernel-name", f"regex:{'|'.join(KERNEL_PREFIXES)}"]
    options += ["--filter-mode", "per-launch-config", "--launch-count", "1"]  # a kernel in a loop counts once
    options += ["--section", "SpeedOfLight", "--section", "Occupancy", "--section", "LaunchStats"]
    steps = []
    for backend in context.backends:
        report = context.out / f"{backend}.ncu-rep"
        report.unlink(missing_ok=True)
        command = [ncu, *options, "--export", report, *_RUN_ONCE, backend, "--size", "long"]
        steps.append(Step(f"{backend}, T 7200", command, functools.partial(readers.read_ncu, ncu, report)))
    return steps


def _nsys(context: Context) -> list[Step]:
    report = context.out / "ops.nsys-rep"
    command = [_gpu_program("nsys", context), "profile", "--trace=cuda,nvtx", "--sample=none"]
    command += [f"--output={report.with_suffix('')}", *_RUN_ONCE, *context.backends, "--size", "long"]
    report.unlink(missing_ok=True)

    def read(log: str) -> str:
        if not report.exists():
            raise Failed("nsys wrote no report")
        return f"The trace is in {report.name}."

    return [Step("trace", command, read, {"VTGFAST_NVTX": "1"})]


def _gpu_program(name: str, context: Context) -> str:
    if not context.gpu:
        raise Skipped("there is no GPU")
    return _program(name)


def _program(name: str) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which(name) or shutil.which(name, path=toolkit):
        return found
    raise Skipped(f"{name} was not found")


STAGES = {
    "build": Stage(_build, 240),
    "tests": Stage(_tests, 240, shares_the_gpu=True),
    "sanitizer": Stage(_sanitizer, 200, shares_the_gpu=True),
    "train": Stage(_train, 200, shares_the_gpu=True),
    "bench": Stage(_bench, 240),
    "epochs": Stage(_epochs, 360),
    "ncu": Stage(_ncu, 120),
    "nsys": Stage(_nsys, 60),
}
