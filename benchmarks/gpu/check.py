"""Build, test, sanitize, train, time and profile on this machine's GPU, and write one report."""

import argparse
import itertools
import platform
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import tables
from benchmarks.gpu.stages import STAGES, Context, Skipped, Stage
from benchmarks.gpu.steps import Ending, run_step, stop_all

_LOG_CHARACTERS = 400_000  # kept from each end of a step's output


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # passed, rehearsed, skipped or FAILED
    note: str
    seconds: float = 0
    endings: Sequence[Ending] = ()


def check(stages: Mapping[str, Stage], context: Context, limit: float) -> int:
    """Run the stages within `limit` seconds. The report is kept up to date, in case the run is cut short."""
    deadline = time.monotonic() + limit
    results = {name: Result(name, "not run", "") for name in stages}
    _write(list(results.values()), context)
    for group in _groups(stages):
        print(f"running {', '.join(group)}", file=sys.stderr, flush=True)
        for result in _side_by_side(lambda name: _run_stage(name, stages[name], context, deadline), group):
            results[result.name] = result
        _write(list(results.values()), context)
    print(f"{_overview(list(results.values()), context)}\n\nThe report is {context.out / 'report.md'}")
    return int(any(result.status == "FAILED" for result in results.values()))


def _groups(stages: Mapping[str, Stage]) -> Iterator[list[str]]:
    for together, group in itertools.groupby(stages, lambda name: stages[name].shares_the_gpu):
        names = list(group)
        yield from [names] if together else ([name] for name in names)


def _side_by_side(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return list(pool.map(function, items))
        except KeyboardInterrupt:
            stop_all()
            raise


def _run_stage(name: str, stage: Stage, context: Context, deadline: float) -> Result:
    began = time.monotonic()
    deadline = min(deadline, began + stage.seconds)
    try:
        steps = stage.plan(context)
    except Skipped as reason:
        return Result(name, "skipped", str(reason))
    if stage.shares_the_gpu:
        endings = _side_by_side(lambda step: run_step(step, deadline), steps)
    else:
        endings = [run_step(step, deadline) for step in steps]
    problems = "; ".join(f"{ending.step.name}: {ending.problem}" for ending in endings if ending.problem)
    status = "FAILED" if problems else "passed" if context.gpu else "rehearsed"
    return Result(name, status, problems, time.monotonic() - began, endings)


def _overview(results: Sequence[Result], context: Context) -> str:
    machine = (
        torch.cuda.get_device_name() if context.gpu else "No GPU, so this is only a rehearsal on the CPU"
    )
    rows = [[result.name, result.status, f"{result.seconds:.0f}", result.note] for result in results]
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"{machine}; {versions}.\n\n{tables.table(['stage', 'result', 'seconds', 'note'], rows)}"


def _write(results: Sequence[Result], context: Context) -> None:
    report, logs = ["# GPU check", _overview(results, context)], []
    for result in results:
        report += [f"## {result.name}"] if result.endings else []
        for ending in result.endings:
            step, log = ending.step, ending.log
            report += [f"**{step.name}**: {ending.problem or 'ok'}", ending.findings]
            if len(log) > 2 * _LOG_CHARACTERS:
                log = f"{log[:_LOG_CHARACTERS]}\n[...]\n{log[-_LOG_CHARACTERS:]}"
            logs.append(f"===== {result.name}: {step.name}\n$ {shlex.join(map(str, step.command))}\n{log}\n")
    (context.out / "report.md").write_text("\n\n".join(filter(None, report)) + "\n", encoding="utf-8")
    (context.out / "logs.txt").write_text("".join(logs), encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.check", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), metavar="DIR")
    parser.add_argument(
        "--limit", type=float, default=1200, metavar="SECONDS", help="for all stages together"
    )
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"{unknown[0]!r} is not a stage; choose from {', '.join(STAGES)}")
    chosen = {name: stage for name, stage in STAGES.items() if name in args.stages or not args.stages}
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        return check(
            chosen, Context(args.out.resolve(), Path(scratch), torch.cuda.is_available()), args.limit
        )


if __name__ == "__main__":
    sys.exit(main())
