"""What every format of file gives: its arrays' keys, their shapes, and rows on request."""

import abc
import contextlib
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import safetensors

from vtgfast.utils.errors import FeatureError, InputError

MAX_INFLATION = 2_000  # deflate shrinks zeros by 1,032
DAMAGED = (
    *(OSError, ValueError, EOFError, RuntimeError, LookupError, TypeError, AttributeError, AssertionError),
    *(SyntaxError, OverflowError, MemoryError, TokenError, struct.error, zlib.error, zipfile.BadZipFile),
    *(pickle.UnpicklingError, safetensors.SafetensorError),
)


class Stored(NamedTuple):
    """An array that may still be on disk."""

    place: str  # for messages
    shape: tuple[int, ...]
    dtype: str
    rows: Callable[[int, int], np.ndarray]  # from start up to stop, in any type that NumPy has
    mapped: Callable[[], np.ndarray] | None = None  # all of it with no copy, and with no checksum checked

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_numeric(self) -> bool:
        return self.is_float or self.dtype.startswith(("int", "uint"))


class Found(NamedTuple):
    """What a format gives for a `Stored`."""

    shape: tuple[int, ...]
    dtype: str
    rows: Callable[[int, int], np.ndarray]
    mapped: Callable[[], np.ndarray] | None = None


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
        explained = self._explained()  # as a decorator, it makes a new context for each call
        found = explained(self._get)(key)
        place = f"{self.path}::{key}" if len(self.keys) > 1 else str(self.path)
        return Stored(
            place, found.shape, found.dtype, explained(found.rows), found.mapped and explained(found.mapped)
        )

    def close(self) -> None:
        self._open.close()

    @abc.abstractmethod
    def _list(self) -> list[str]: ...

    @abc.abstractmethod
    def _get(self, key: str) -> Found: ...

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except DAMAGED as error:
            reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200]
            raise FeatureError(
                f"{self.path}: not a readable {self.kind} file ({reason or 'cut short'})"
            ) from None


def require_size(shape: tuple[int, ...], size: int, available: int) -> None:
    """Refuse a header whose `shape` takes `size` bytes where the file can give only `available`."""
    if size > available or min(shape, default=0) < 0:
        raise ValueError(f"it is cut short or damaged: its header claims the shape {list(shape)}")
