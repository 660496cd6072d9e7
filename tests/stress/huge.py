"""Tensors of more than 2^31 elements that take little memory, and room for those that take a lot."""

import contextlib
import ctypes
import mmap
import os
import re
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

_NO_RESERVE, _FIXED = 0x4000, 0x10  # Linux's flags for mmap
_ALIASED = 2**24  # bytes


def zeros(*shape, dtype=torch.float32):
    """Its pages take memory only once they are written."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)  # mmap refuses an empty map, which is no reason to skip
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError:
        pytest.skip(f"cannot map {size >> 30} GiB of addresses")
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # far fewer faults in reading it
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def with_aliased_middle(*shape, dtype):
    """For an output whose first and last 16 MiB alone are read. All between shares one block of memory."""
    tensor, map_at = zeros(*shape, dtype=dtype), ctypes.CDLL(None).mmap
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    map_at.restype = ctypes.c_void_p
    with open(os.memfd_create("middle"), "wb") as block:
        block.truncate(_ALIASED)
        for offset in range(_ALIASED, tensor.nbytes - 2 * _ALIASED, _ALIASED):
            place, flags = tensor.data_ptr() + offset, mmap.MAP_SHARED | mmap.MAP_POPULATE | _FIXED
            assert (
                map_at(place, _ALIASED, mmap.PROT_READ | mmap.PROT_WRITE, flags, block.fileno(), 0) == place
            )
    return tensor


@contextlib.contextmanager
def room_for(gigabytes):
    """Skips unless that much memory is free. Of tests that run side by side, one has the room at a time."""
    import fcntl

    with open(Path(tempfile.gettempdir(), f"vtgfast-huge-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _free_bytes() < (gigabytes + 2) * 1e9:
            pytest.skip(f"needs {gigabytes + 2} GB of free memory")
        try:
            yield
        except Exception as error:
            traceback.clear_frames(
                error.__traceback__
            )  # pytest would keep their tensors through the next test
            raise


def _free_bytes():
    free = int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
        free = min(free, limit - used)
    return free
