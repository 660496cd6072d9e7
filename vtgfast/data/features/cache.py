"""Prepared arrays, kept in a temporary file.

The system holds as much of it in memory as it can spare, so reading is quick and the process stays small.
"""

import contextlib
import math
import mmap
import shutil
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

CACHE_BYTES = 2 << 30


class _Entry(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Cache:
    """It takes arrays up to `CACHE_BYTES`, or a quarter of the free disk, and goes with the process."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._used = self._room = 0
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile(prefix="vtgfast-", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._room = min(CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def append(self, key: str, rows: np.ndarray) -> bool:
        """Add rows to the newest array, or start one. If they do not fit, the whole array is dropped."""
        entry = self._entries.pop(key, None) or _Entry(self._used, (0, *rows.shape[1:]), rows.dtype)
        if not self._write(rows):
            self._room = 0
            return False
        self._entries[key] = entry._replace(shape=(entry.shape[0] + len(rows), *entry.shape[1:]))
        return True

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Read-only. Mapped anew for each read, so that the pages leave the process with the array."""
        offset, (length, *row), dtype = self._entries[key]
        shape = min(stop, length) - start, *row
        page, skip = divmod(offset + start * math.prod(row) * dtype.itemsize, mmap.ALLOCATIONGRANULARITY)
        if not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        mapped = mmap.mmap(
            self._file.fileno(),
            skip + size,
            access=mmap.ACCESS_READ,
            offset=page * mmap.ALLOCATIONGRANULARITY,
        )
        return np.ndarray(shape, dtype, mapped, skip)

    def _write(self, rows: np.ndarray) -> bool:
        if self._used + rows.nbytes > self._room:
            return False
        self._file.seek(self._used)
        self._used += rows.nbytes
        try:
            return self._file.write(np.ascontiguousarray(rows).data) == rows.nbytes
        except OSError:  # the disk filled up
            return False
