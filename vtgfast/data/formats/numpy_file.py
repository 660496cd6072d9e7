""".npy and .npz files. Nothing is unpickled."""

import functools
import io
import math
import os
import struct
import warnings
import zipfile
from typing import IO

import numpy as np

from vtgfast.data.formats.array_file import MAX_INFLATION, ArrayFile, Found, require_held

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it applies only after reading the header


class NumPyFile(ArrayFile):
    kind = "NumPy"

    def _list(self) -> list[str]:
        self._file = self._open.enter_context(self.path.open("rb"))
        self._size = os.fstat(self._file.fileno()).st_size
        if self._file.read(2) != b"PK":
            self._zip = None
            return [""]
        self._zip = self._open.enter_context(zipfile.ZipFile(self._file))
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    def _get(self, key: str) -> Found:
        file: IO[bytes] = self._file
        plain: int | None = 0  # where the array's bytes lie in the file, unless they are compressed
        if self._zip is None:
            file.seek(0)
            held = self._size
        else:
            member = self._zip.getinfo(f"{key}.npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is not compressed as NumPy does it")
            plain = self._start_of(member) if member.compress_type == zipfile.ZIP_STORED else None
            file, held = self._zip.open(member), min(member.file_size, self._size * MAX_INFLATION)
        shape, fortran, dtype = _npy_header(file)
        if dtype.hasobject:
            return shape, "pickled objects", _never
        first, size = file.tell(), math.prod(shape) * dtype.itemsize
        require_held(shape, size, held - first)

        def read(offset: int, part: tuple[int, ...]) -> np.ndarray:
            source = file  # read in order, a zip member has its checksum checked
            if plain is None:
                _skip_to(file, first + offset)
            elif file.tell() != first + offset:
                (source := self._file).seek(plain + first + offset)
            return np.frombuffer(source.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)

        if fortran:  # its rows are not contiguous
            whole = functools.cache(lambda: read(0, shape[::-1]).T)
            return shape, dtype.name, lambda start, stop: whole()[start:stop]
        row = math.prod(shape[1:]) * dtype.itemsize
        return shape, dtype.name, lambda start, stop: read(start * row, (stop - start, *shape[1:]))

    def _start_of(self, member: zipfile.ZipInfo) -> int:
        """A local header has 30 bytes, the last four of which give the lengths of two more fields."""
        self._file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))


def _skip_to(file: IO[bytes], position: int) -> None:
    """In small steps, as a zip member's own seek inflates 16 MB at a time."""
    if file.tell() > position:
        file.seek(0)
    while file.read(min(position - file.tell(), 1 << 18)):
        pass


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    magic = file.read(8)
    if not magic.startswith(b"\x93NUMPY"):
        raise ValueError("it holds pickled objects, or no array" if magic else "it is empty")
    old = magic[6] == 1
    length = file.read(2 if old else 4)
    if (size := int.from_bytes(length, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {size:,} bytes")
    parse = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that Python 2 wrote it
        return parse(io.BytesIO(length + file.read(size)))


def _never(start: int, stop: int) -> np.ndarray:
    raise ValueError("it holds no numbers")
