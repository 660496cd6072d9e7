"""Running a check in a process of its own, so that a hang or a crash fails one test and no more."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(command, seconds, environment=None):
    """The finished process, on the CPU alone. After `seconds` it is killed, with all that it started."""
    command = list(map(str, command))
    # Threads that spin while they wait are slow beside other tests.
    defaults = {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | defaults | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output = f"{process.communicate()[0]}\nstill running after {seconds} s"
    return subprocess.CompletedProcess(command, process.returncode, output)


def assert_passes_alone(module, check, *arguments, seconds=240):
    """Call the function `check` of `module` in a new Python. `arguments` must survive `repr`."""
    script = f"from {module} import {check}; {check}(*{arguments!r})"
    done = run([sys.executable, "-X", "faulthandler", "-c", script], seconds)
    assert done.returncode == 0, done.stdout
