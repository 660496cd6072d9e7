"""What each stage of the GPU check takes from its commands' output, and when that shows a failure."""

import csv
import json
import re
import subprocess
from pathlib import Path

from benchmarks.gpu import tables
from benchmarks.gpu.cases import FUSED_OPS
from benchmarks.gpu.steps import Failed, fenced

_NCU_COLUMNS = {
    "SM %": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "memory %": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM %": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy %": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "registers": "launch__registers_per_thread",
    "blocks": "launch__grid_size",
}


def read_tests(log: str) -> str:
    lines = log.splitlines()
    failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
    totals = [line for line in lines if re.search(r"\b\d+ (passed|failed)\b.* in \d", line)]
    if not totals:
        raise Failed("no test ran")
    return fenced([*failures[:40], totals[-1]])


def read_sanitizer(log: str) -> str:
    summaries = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: .*", log)
    if not summaries or "Target application returned an error" in log:
        raise Failed("the sanitizer did not see the ops through")
    for summary in summaries:
        if re.search(r"[1-9]", summary):
            raise Failed(summary)
    return summaries[-1]


def read_training(run: Path, log: str) -> str:
    epochs = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    losses = [json.loads(epoch)["loss"] for epoch in epochs]
    shown = ", ".join(f"{loss:.3f}" for loss in losses)
    if not losses[-1] < losses[0]:
        raise Failed(f"the loss did not fall: {shown}")
    return f"Loss by epoch on synthetic data: {shown}."


def read_profile(log: str) -> str:
    if "word_gate.backward" not in log or "saw no GPU work" in log:
        raise Failed("the profile lacks the ops' ranges or their GPU work")
    caveat = "Other commands ran beside this one, so these times are not a measurement."
    return f"{caveat}\n\n{fenced(log[log.index('Per step') :].splitlines())}"


def read_ncu(ncu: str, report: Path, log: str) -> str:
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
