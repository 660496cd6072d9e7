"""Folders of NumPy files, one for each video or query."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike

_DAMAGED = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
)


class ArrayFolder:
    """`<id>.npz` or `<id>.npy` files, given as FOLDER or FOLDER::KEY. With no key, `usual_keys` are tried."""

    def __init__(self, source: PathLike, usual_keys: Sequence[str] = ()) -> None:
        folder, _, self.key = os.fspath(source).partition("::")
        self.folder, self._usual_keys = Path(folder), usual_keys
        if not self.folder.is_dir():
            raise InputError(f"{folder}: no such folder of features")

    def find(self, name: str) -> Path | None:
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError(f"the id {name!r} points outside {self.folder}")
        paths = (self.folder / f"{name}{suffix}" for suffix in (".npz", ".npy"))
        return next((path for path in paths if os.path.isfile(path)), None)

    def load(self, name: str) -> tuple[Path, np.ndarray]:
        path = self.find(name)
        if path is None:
            raise InputError(f"{self.folder}: no {name}.npz or {name}.npy")
        try:
            return path, self._pick(path)
        except InputError:
            raise
        except _DAMAGED as error:
            reason = "it holds pickled objects, or no array" if "pickle" in str(error) else error
            raise InputError(f"{path}: not a readable NumPy file ({reason})") from None

    def _pick(self, path: Path) -> np.ndarray:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            if key := self.key or next((key for key in self._usual_keys if key in content.files), None):
                if key not in content.files:
                    raise InputError(f"{path}: no array {key!r}; it has {some(content.files)}")
                return np.asarray(content[key])
            arrays = [np.asarray(content[key]) for key in content.files]
            fitting = arrays if len(arrays) == 1 else [array for array in arrays if array.ndim in (2, 4)]
            if len(fitting) != 1:
                raise InputError(
                    f"{path}: pick one of its arrays ({some(content.files)}) as {self.folder}::KEY"
                )
            return fitting[0]


def as_floats(array: np.ndarray, path: Path, row: str, *, keep_half: bool = False) -> np.ndarray:
    """Float32, or float16 if it is that and `keep_half`. `row` says what the first axis counts."""
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(
            array, np.float16 if keep_half and array.dtype == np.float16 else np.float32
        )
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        raise InputError(f"{path}: {row} {finite.argmin()} holds NaN or infinity")
    return array
