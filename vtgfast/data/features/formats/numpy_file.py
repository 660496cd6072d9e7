""".npy and .npz files. Nothing is unpickled."""

import functools
import io
import math
import struct
import warnings
import zipfile
from typing import IO

import numpy as np

from vtgfast.data.features.formats.array_file import MAX_INFLATION, ArrayFile, Found, require_size

_MAX_HEADER_BYTES = 10_012  # NumPy's own limit, which it applies only after reading the header

# Not around each read, since catch_warnings is unsafe in threads.
warnings.filterwarnings("ignore", "Reading `.npy` or `.npz` file required additional header parsing")


class NumPyFile(ArrayFile):
    """`np.load` maps a .npy file. It would read a member of a .npz whole, so those are read by rows here."""

    kind = "NumPy"

    def _list(self) -> list[str]:
        self._file = self._open.enter_context(self.path.open("rb"))
        self._zip = (
            self._open.enter_context(zipfile.ZipFile(self._file)) if self._file.read(2) == b"PK" else None
        )
        names = self._zip.namelist() if self._zip else [".npy"]
        return [name.removesuffix(".npy") for name in names if name.endswith(".npy")]

    def _get(self, key: str) -> Found:
        if self._zip:
            return self._get_member(self._zip, self._zip.getinfo(f"{key}.npy"))
        shape, _, dtype = _read_header(self._file, self.path.stat().st_size)
        # Mapped anew for each read, or a long video's pages would pile up in the process.
        mapped = functools.partial(np.load, self.path, mmap_mode="r")
        return Found(shape, _name(dtype), lambda start, stop: np.array(mapped()[start:stop]), mapped)

    def _get_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Found:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is not compressed as NumPy does it")
        file = archive.open(member)
        shape, fortran, dtype = _read_header(
            file, min(member.file_size, self.path.stat().st_size * MAX_INFLATION)
        )
        first, row = file.tell(), math.prod(shape[1:]) * dtype.itemsize
        if fortran:  # its rows are not contiguous
            whole = functools.cache(lambda: np.load(archive.open(member)))
            return Found(shape, _name(dtype), lambda start, stop: whole()[start:stop])

        def rows(start: int, stop: int) -> np.ndarray:
            source, position = file, first + start * row  # read in order, a member has its checksum checked
            if member.compress_type == zipfile.ZIP_DEFLATED:
                _skip_to(file, position)
            elif file.tell() != position:
                (source := self._file).seek(self._start_of(member) + position)
            return np.frombuffer(source.read((stop - start) * row), dtype).reshape(stop - start, *shape[1:])

        def mapped() -> np.ndarray:
            return np.memmap(self.path, dtype, "r", self._start_of(member) + first, shape)

        return Found(
            shape, _name(dtype), rows, mapped if member.compress_type == zipfile.ZIP_STORED else None
        )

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


def _read_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the dtype. `file` is left where the values start."""
    file.seek(0)
    head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    old = np.lib.format.read_magic(head) == (1, 0)
    parse = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = parse(head)
    if not dtype.hasobject:  # which is refused as no numbers, if it is the array that is wanted
        require_size(shape, math.prod(shape) * dtype.itemsize, size - head.tell())
    file.seek(head.tell())
    return shape, fortran, dtype


def _name(dtype: np.dtype) -> str:
    return "pickled objects" if dtype.hasobject else dtype.name
