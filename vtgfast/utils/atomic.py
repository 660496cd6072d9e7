"""Writes that leave a whole file or none."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from vtgfast.utils.paths import PathLike

PARTIAL_FILES = ".*.partial"  # what `replacing` leaves behind if its process is killed


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole and on the disk."""
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or /dev/stdout must not be replaced
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        _flush(partial, os.O_RDWR)
        partial.replace(target)
    except OSError as error:
        if error.errno and str(error.filename or partial) == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Put its names on the disk, where the system can."""
    with contextlib.suppress(OSError):
        _flush(folder, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
