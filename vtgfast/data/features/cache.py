"""Prepared arrays, kept in a temporary file.

The system holds as much of it in memory as it can spare, so reading is quick and the process stays small.
"""

import contextlib
import math
import mmap
import shutil
import tempfile
import threading
import weakref
from typing import NamedTuple

import numpy as np

CACHE_BYTES = 2 << 30
MAPPED_BYTES = 1 << 20  # below this, a copy costs less than a map


class _Entry(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Cache:
    """It takes arrays up to `CACHE_BYTES`, or a quarter of the free disk, and goes with the process."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._used = self._room = 0
        self._lock = threading.Lock()  # readers share the file's position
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

    def read(self, key: str, start: int, stop: int, *, may_map: bool = False) -> np.ndarray:
        """With `may_map`, large rows are a read-only map, which keeps a file open while the array lives."""
        offset, (length, *row), dtype = self._entries[key]
        shape, offset = (min(stop, length) - start, *row), offset + start * math.prod(row) * dtype.itemsize
        if may_map and (size := math.prod(shape) * dtype.itemsize) >= MAPPED_BYTES:
            skip = offset % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(
                self._file.fileno(), skip + size, access=mmap.ACCESS_READ, offset=offset - skip
            )
            return np.ndarray(shape, dtype, mapped, skip)
        rows = np.empty(shape, dtype)
        rest = rows.reshape(-1).view(np.uint8).data
        with self._lock:
            self._file.seek(offset)
            while rest:
                if not (count := self._file.readinto(rest)):
                    raise OSError("the temporary file of features was cut short")
                rest = rest[count:]
        return rows

    def _write(self, rows: np.ndarray) -> bool:
        if self._used + rows.nbytes > self._room:
            return False
        self._file.seek(self._used)
        self._used += rows.nbytes
        try:
            return self._file.write(np.ascontiguousarray(rows).data) == rows.nbytes
        except OSError:  # the disk filled up
            return False
