"""The commands of each stage of the GPU check, and what to read from their output."""

import csv
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu import tables
from benchmarks.gpu.cases import FUSED_OPS
from benchmarks.gpu.driver import KERNEL_PREFIXES
from benchmarks.gpu.steps import Failed, Step, fenced

_PYTHON = sys.executable
_DRIVER = (_PYTHON, "-m", "benchmarks.gpu.driver")
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_NCU_COLUMNS = {
    "SM %": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory %": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM %": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy %": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "registers": "launch__registers_per_thread",
    "blocks": "launch__grid_size",
}


class Skipped(Exception):
    """This machine lacks something that the stage needs."""


@dataclass(frozen=True)
class Setting:
    out: Path
    scratch: Path
    gpu: bool

    @property
    def backends(self) -> tuple[str, ...]:
        return ("triton", "cuda") if self.gpu else ("reference",)


@dataclass(frozen=True)
class Stage:
    plan: Callable[[Setting], list[Step]]
    seconds: float
    shares_the_gpu: bool = False  # its steps run side by side, and beside those of neighbours that do too


def _build(setting: Setting) -> list[Step]:
    wanted = "cuda" if setting.gpu else "cpu"
    load = f"import sys, vtgfast.ops.backends as b; sys.exit(b.why_missing({wanted!r}))"
    return [
        Step("compile", [_PYTHON, "setup.py", "build_ext", "--inplace"]),
        Step(f"load the {wanted} back end", [_PYTHON, "-c", load]),
    ]


def _tests(setting: Setting) -> list[Step]:
    command = [_PYTHON, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-rfE", "--durations=10"]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if not setting.gpu:
        return [Step("collect", [*command, "--collect-only"], lambda log: log.splitlines()[-1])]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(max(1, min(12, (os.cpu_count() or 1) - 4))), "--dist", "worksteal"]
    return [Step("pytest", command, read_tests, {**_ONE_THREAD, "COLUMNS": "240"})]


def read_tests(log: str) -> str:
    lines = log.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
    totals = [line for line in lines if re.search(r"\b\d+ (passed|failed)\b.* in \d", line)]
    if not totals:
        raise Failed("no test ran")
    return fenced([*failures[:40], totals[-1]])


def _sanitizer(setting: Setting) -> list[Step]:
    if not setting.gpu:
        return [Step("driver alone", [*_DRIVER, "reference", "--size", "ragged"])]
    # Libraries probe the driver with calls that are meant to fail; our own launches are checked by the ops.
    tool = [_program("compute-sanitizer"), "--error-exitcode", "1", "--report-api-errors", "no"]
    tool += ["--launch-timeout", "0"]  # importing PyTorch can outlast the default
    tool += [word for prefix in KERNEL_PREFIXES for word in ("--kernel-name", f"kns={prefix}")]
    # With the caching allocator, a stray access would land in a block that the sanitizer counts as ours.
    env = {**_ONE_THREAD, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [
        Step(
            f"{check}, {backend}, {size} shapes",
            [*tool, "--tool", check, *_DRIVER, backend, "--size", size],
            read_sanitizer,
            env,
        )
        for backend in setting.backends
        for check, size in (("memcheck", "small"), ("memcheck", "ragged"), ("racecheck", "small"))
    ]


def read_sanitizer(log: str) -> str:
    summaries = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: .*", log)
    if not summaries or "Target application returned an error" in log:
        raise Failed("the sanitizer did not see the driver through")
    for summary in summaries:
        if re.search(r"[1-9]", summary):
            raise Failed(summary)
    return summaries[-1]


def _train(setting: Setting) -> list[Step]:
    size = ["--set", "precision=fp16"] + ([] if setting.gpu else ["--set", "synthetic.videos=60"])
    steps = []
    for backend in setting.backends:
        run, env = setting.scratch / f"run-{backend}", {**_ONE_THREAD, "VTGFAST_BACKEND": backend}
        train = [_PYTHON, "-m", "vtgfast.train", "--out", run, "--set", "epochs=3", *size]
        steps.append(Step(f"fp16, {backend}", train, functools.partial(read_training, run), env))
    profile = [_PYTHON, "-m", "vtgfast", "profile", "span", "--out", setting.scratch / "trace.json"]
    profile += [] if setting.gpu else ["--steps", "1", "--set", "batch_size=4"]
    return [*steps, Step("profile", profile, _read_profile, _ONE_THREAD)]


def read_training(run: Path, log: str) -> str:
    epochs = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    losses = [json.loads(epoch)["loss"] for epoch in epochs]
    shown = ", ".join(f"{loss:.3f}" for loss in losses)
    if not losses[-1] < losses[0]:
        raise Failed(f"the loss did not fall: {shown}")
    return f"Loss by epoch on synthetic data: {shown}."


def _read_profile(log: str) -> str:
    if "word_gate.backward" not in log or "saw no GPU work" in log:
        raise Failed("the profile lacks the ops' ranges or their GPU work")
    caveat = "Other commands ran beside this one, so these times are not a measurement."
    return f"{caveat}\n\n{fenced(log[log.index('Per step') :].splitlines())}"


def _bench(setting: Setting) -> list[Step]:
    report = setting.out / "bench.json"
    report.unlink(missing_ok=True)
    command = [_PYTHON, "-m", "benchmarks.gpu.run", "--out", setting.out, "--with-backward"]
    command += [] if setting.gpu else ["--rehearse", "--compile", "off", "--match", "bwd"]
    return [Step("benchmarks", command, lambda log: tables.summary(json.loads(report.read_bytes())))]


def _ncu(setting: Setting) -> list[Step]:
    ncu = _gpu_program("ncu", setting)
    options = ["--clock-control", "none", "--kernel-name", f"regex:{'|'.join(KERNEL_PREFIXES)}"]
    options += ["--filter-mode", "per-launch-config", "--launch-count", "1"]  # a kernel in a loop counts once
    options += ["--section", "SpeedOfLight", "--section", "Occupancy", "--section", "LaunchStats"]
    steps = []
    for backend in setting.backends:
        report = setting.out / f"{backend}.ncu-rep"
        report.unlink(missing_ok=True)
        command = [ncu, *options, "--export", report, *_DRIVER, backend, "--size", "long"]
        steps.append(Step(f"{backend}, T 7200", command, functools.partial(_read_ncu, ncu, report)))
    return steps


def _read_ncu(ncu: str, report: Path, log: str) -> str:
    command = [ncu, "--import", str(report), "--csv", "--page", "raw", "--print-units", "base"]
    return summarize_ncu(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    )


def summarize_ncu(raw_page: str) -> str:
    """A row for each kernel of ncu's raw CSV page, whose second line holds the units."""
    lines = [line for line in raw_page.splitlines() if line.startswith('"')]
    kernels = [row for row in csv.DictReader(lines) if row["Kernel Name"]]
    # The sanitizer picks kernels by the same names, so this also shows that it had some to check.
    if unseen := [op for op in FUSED_OPS if not any(op in row["Kernel Name"] for row in kernels)]:
        raise Failed(f"ncu saw no kernel of {', '.join(unseen)}")

    def cell(row: dict[str, str], metric: str, unit: float = 1) -> str:
        try:
            return f"{float(row[metric].replace(',', '')) / unit:.0f}"
        except (KeyError, ValueError):
            return "-"

    rows = [
        [
            tables.short_name(row["Kernel Name"]),
            cell(row, "gpu__time_duration.sum", unit=1e3),
            *(cell(row, metric) for metric in _NCU_COLUMNS.values()),
        ]
        for row in kernels
    ]
    return tables.table(["kernel", "µs", *_NCU_COLUMNS], rows)


def _nsys(setting: Setting) -> list[Step]:
    report = setting.out / "ops.nsys-rep"
    command = [_gpu_program("nsys", setting), "profile", "--trace=cuda,nvtx", "--sample=none"]
    command += [f"--output={report.with_suffix('')}", *_DRIVER, *setting.backends, "--size", "long"]
    report.unlink(missing_ok=True)

    def read(log: str) -> str:
        if not report.exists():
            raise Failed("nsys wrote no report")
        return f"The trace is in {report.name}."

    return [Step("trace", command, read, {"VTGFAST_NVTX": "1"})]


def _gpu_program(name: str, setting: Setting) -> str:
    if not setting.gpu:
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
    "ncu": Stage(_ncu, 120),
    "nsys": Stage(_nsys, 60),
}
