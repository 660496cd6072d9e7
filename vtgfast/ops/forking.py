"""Keeps OpenMP usable in a forked child.

A child inherits GNU OpenMP's record of its parent's threads, but not the threads, and waits for them for ever
in its first parallel loop. So they are ended before each fork, and both processes start new ones when they
next need them. PyTorch shares those threads, and copies tensors for the kernels on them.
"""

import ctypes
import os
import sys
from pathlib import Path

import torch  # noqa: F401  (loads OpenMP)

_SOFT_PAUSE = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of /proc/self/stat


def end_threads_before_forks() -> None:
    if sys.platform != "linux" or _may_have_lost_threads():
        return
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))


def _may_have_lost_threads() -> bool:
    """True if this process was itself forked before now. Ending threads that are gone would hang."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return True
    return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
