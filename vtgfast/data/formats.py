"""The arrays in one file: NumPy, PyTorch, safetensors or HDF5. Values are read only when asked for."""

import abc
import contextlib
import functools
import io
import math
import os
import pickle
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import safetensors
import torch

from vtgfast.data.errors import InputError

Fault = Literal["missing", "ambiguous", "empty", "non_finite", "unreadable", "mismatched"]

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it applies only after reading the header
_MAX_INFLATION = 2_000  # deflate shrinks zeros by 1,032
_MAX_DEPTH = 8  # of dicts in a PyTorch file, which may hold themselves
_DAMAGED = (
    *(OSError, ValueError, EOFError, RuntimeError, LookupError, TypeError, AttributeError, AssertionError),
    *(SyntaxError, OverflowError, MemoryError, TokenError, struct.error, zlib.error, zipfile.BadZipFile),
    *(pickle.UnpicklingError, safetensors.SafetensorError),
)


class FeatureError(InputError):
    """What is wrong with one video's or query's features."""

    def __init__(self, message: str, fault: Fault = "unreadable") -> None:
        super().__init__(message)
        self.fault = fault


class Stored(NamedTuple):
    """An array that may still be on disk."""

    place: str  # for messages
    shape: tuple[int, ...]
    dtype: str
    rows: Callable[[int, int], np.ndarray]  # from start up to stop, in any type that NumPy has

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_numeric(self) -> bool:
        return self.is_float or self.dtype.startswith(("int", "uint"))


class ArrayFile(abc.ABC):
    """An open file. `keys` name its arrays, with / between levels; a bare array's key is empty."""

    kind: str

    def __init__(self, path: Path) -> None:
        self.path, self._open = path, contextlib.ExitStack()
        try:
            with self._explained():
                self.keys = self._list()
        except BaseException:
            self.close()
            raise

    def get(self, key: str) -> Stored:
        with self._explained():
            shape, dtype, rows = self._get(key)

        def explained_rows(start: int, stop: int) -> np.ndarray:
            with self._explained():
                return rows(start, stop)

        return Stored(
            f"{self.path}::{key}" if len(self.keys) > 1 else str(self.path), shape, dtype, explained_rows
        )

    def close(self) -> None:
        self._open.close()

    @abc.abstractmethod
    def _list(self) -> list[str]: ...

    @abc.abstractmethod
    def _get(self, key: str) -> "_Found": ...

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _DAMAGED as error:
            reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200]
            raise FeatureError(
                f"{self.path}: not a readable {self.kind} file ({reason or 'cut short'})"
            ) from None


_Found = tuple[tuple[int, ...], str, Callable[[int, int], np.ndarray]]


class _NumPy(ArrayFile):
    kind = "NumPy"

    def _list(self) -> list[str]:
        self._file = self._open.enter_context(self.path.open("rb"))
        self._size = os.fstat(self._file.fileno()).st_size
        if self._file.read(2) != b"PK":
            self._zip = None
            return [""]
        self._zip = self._open.enter_context(zipfile.ZipFile(self._file))
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    def _get(self, key: str) -> _Found:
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
            file, held = self._zip.open(member), min(member.file_size, self._size * _MAX_INFLATION)
        shape, fortran, dtype = _npy_header(file)
        if dtype.hasobject:
            return shape, "pickled objects", _never
        first, size = file.tell(), math.prod(shape) * dtype.itemsize
        _require_held(shape, size, held - first)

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


def _require_held(shape: tuple[int, ...], size: int, held: int) -> None:
    if size > held or min(shape, default=0) < 0:
        raise ValueError(f"it is cut short or damaged: its header claims the shape {list(shape)}")


def _never(start: int, stop: int) -> np.ndarray:
    raise ValueError("it holds no numbers")


class _Torch(ArrayFile):
    kind = "PyTorch"

    def _list(self) -> list[str]:
        self._tensors = dict(_tensors_in(load_tensors(self.path)))
        self._open.callback(self._tensors.clear)
        return list(self._tensors)

    def _get(self, key: str) -> _Found:
        tensor = self._tensors[key]
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise ValueError("its tensor is not a dense one")
        shape, held = tuple(tensor.shape), tensor.untyped_storage().nbytes()
        _require_held(
            shape, tensor.numel() * tensor.element_size(), held * _MAX_INFLATION
        )  # it may be expanded
        return shape, _dtype_name(tensor.dtype), lambda start, stop: _as_numpy(tensor[start:stop])


def load_tensors(path: Path) -> Any:
    """What a PyTorch file holds, if that is only tensors and plain values."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of a file that is then refused
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except _DAMAGED as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise FeatureError(
                f"{path}: it holds a {found[1]}; only tensors and plain values are loaded"
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise FeatureError(f"{path}: {error.strerror}") from None
        raise FeatureError(f"{path}: not a PyTorch file, or a damaged one") from None


def _tensors_in(whole: Any) -> Iterator[tuple[str, torch.Tensor]]:
    pending, seen = [("", whole, 0)], set()
    for key, content, depth in pending:
        if isinstance(content, torch.Tensor):
            yield key, content
        elif isinstance(content, dict | list | tuple) and depth < _MAX_DEPTH and id(content) not in seen:
            seen.add(id(content))
            items = content.items() if isinstance(content, dict) else enumerate(content)
            pending += [(f"{key}/{name}" if key else str(name), value, depth + 1) for name, value in items]


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, so that the file's mapping can go."""
    exotic = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64)
    return tensor.detach().to(torch.float32 if exotic else tensor.dtype, copy=True).numpy()


class _Safetensors(ArrayFile):
    kind = "safetensors"

    def _list(self) -> list[str]:
        self._file = self._open.enter_context(safetensors.safe_open(self.path, "pt"))
        return list(self._file.keys())

    def _get(self, key: str) -> _Found:
        part = self._file.get_slice(key)
        dtype = part.get_dtype()
        for short, name in (("BF", "bfloat"), ("F", "float"), ("I", "int"), ("U", "uint")):
            dtype = re.sub(rf"^{short}(?=\d)", name, dtype)
        return tuple(part.get_shape()), dtype.lower(), lambda start, stop: _as_numpy(part[start:stop])


class _HDF5(ArrayFile):
    kind = "HDF5"

    def _list(self) -> list[str]:
        try:
            import h5py
        except ImportError:
            raise InputError(
                f'{self.path}: HDF5 needs h5py; from a clone, pip install ".[formats]"'
            ) from None
        self._file = self._open.enter_context(h5py.File(self.path, "r", locking=False))
        links: list[tuple[bytes, int]] = []
        self._file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
        self._links = {name.decode() for name, kind in links if kind != h5py.h5l.TYPE_HARD}
        return [
            name.decode()
            for name, kind in links
            if kind != h5py.h5l.TYPE_HARD
            or h5py.h5o.get_info(self._file.id, name).type == h5py.h5o.TYPE_DATASET
        ]

    def _get(self, key: str) -> _Found:
        if key in self._links or (array := self._file[key]).is_virtual or array.external:
            raise FeatureError(f"{self.path}::{key}: it is a link to data elsewhere, which is not followed")
        shape = array.shape or ()
        size = math.prod(shape) * array.dtype.itemsize if shape else 0
        _require_held(shape, size, array.id.get_storage_size() * (_MAX_INFLATION if array.compression else 1))
        return shape, array.dtype.name, lambda start, stop: array[start:stop]


# Where one id has several files, the first of these wins.
_FORMATS: dict[str, type[ArrayFile]] = {
    ".npz": _NumPy,
    ".npy": _NumPy,
    ".safetensors": _Safetensors,
    ".pt": _Torch,
    ".pth": _Torch,
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".hdf": _HDF5,
}
SUFFIXES = tuple(_FORMATS)


def open_arrays(path: Path) -> ArrayFile:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: features must be a folder, or a file ending in {', '.join(SUFFIXES)}")
    return _FORMATS[path.suffix.lower()](path)
