"""Runs a stage's commands under a time limit, and says how each ended."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_TAIL_LINES = 25
_running: set[subprocess.Popen[bytes]] = set()


class Failed(Exception):
    """A command ended well, but its output shows a fault."""


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str | Path]
    read: Callable[[str], str] = lambda log: ""  # the command's output -> Markdown; may raise
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    step: Step
    problem: str | None
    findings: str
    log: str


def run_step(step: Step, deadline: float) -> Ending:
    """`deadline` is on `time.monotonic`'s clock."""
    problem, log = _execute(step, deadline - time.monotonic())
    findings = ""
    try:
        # Even after a failure: what a benchmark or a test run did finish is worth reporting.
        findings = step.read(log)
    except Exception as error:
        problem = problem or (str(error) if isinstance(error, Failed) else repr(error))
    if problem and not findings and log.strip():
        findings = fenced(log.splitlines()[-_TAIL_LINES:])
    return Ending(step, problem, findings, log)


def stop_all() -> None:
    """Commands have process groups of their own, which the terminal's Ctrl-C does not reach."""
    for process in list(_running):
        _signal_group(process, signal.SIGKILL)


def fenced(lines: Sequence[str]) -> str:
    return "\n".join(["```", *(line[:240] for line in lines), "```"])


def _execute(step: Step, seconds: float) -> tuple[str | None, str]:
    if seconds <= 0:
        return "no time was left to start it", ""
    paths = [ROOT, Path(__file__).parent / "checkout", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", **step.env}
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return f"it did not start: {error}", ""
        _running.add(process)
        try:
            status = process.wait(seconds)
            problem = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"stopped at its time limit, after {seconds:.0f} s"
            # Interrupted first, so that pytest can still list its failures.
            _signal_group(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            _signal_group(process, signal.SIGKILL)  # a worker left behind would disturb the timed stages
            process.wait()
            _running.discard(process)
        log.seek(0)
        return problem, log.read().decode(errors="replace")


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
