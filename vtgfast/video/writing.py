"""Adding videos to a store, so that an interruption at any point loses nothing that was whole."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from vtgfast.data.errors import InputError
from vtgfast.data.store import FORMAT, MANIFEST, VERSION, Encoding, Store, Video, is_store, key_of, read_video
from vtgfast.video.paths import absolute, plain_stem

WORK = ".work"  # locks, and the rows of videos that are under way; no reader looks here
CHECKPOINT_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Source:
    """A video file as it is now."""

    given: str
    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, given: str) -> "Source":
        status = os.stat(given)
        return cls(given, absolute(given), status.st_size, status.st_mtime_ns)

    @property
    def array(self) -> str:
        return f"{plain_stem(self.path)}-{key_of(f'{self.path} {self.size} {self.modified_ns}')}"

    def digest(self) -> str:
        digest = hashlib.sha256()
        with open(self.path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def matches(self, video: Video) -> bool:
        return (self.size, self.modified_ns) == (video.size, video.modified_ns)


def require_room_for_store(folder: Path) -> None:
    """Refuse a folder that holds something else."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder}: a file, not a folder")
    # Listing comes first, since another rank may be making the store right now.
    if folder.is_dir() and any(name[0] != "." for name in os.listdir(folder)) and not is_store(folder):
        raise InputError(f"--out {folder}: neither empty nor a feature store; name a new folder")


def create_store(folder: Path, encoding: Encoding) -> Store:
    """The store in `folder`, which may be another process's, with another encoding."""
    with _locked(folder, "store"):
        if not is_store(folder):
            manifest = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(encoding)}
            _write_json(folder, folder / MANIFEST, manifest)
    return Store(folder)


def rename_encoder(store: Store, name: str) -> None:
    """Record a new place for the same weights."""
    path = store.folder / MANIFEST
    with _locked(store.folder, "store"):
        _write_json(store.folder, path, json.loads(path.read_bytes()) | {"encoder": name})


def row_shapes(encoding: Encoding) -> dict[str, tuple[int, ...]]:
    tokens = {"tokens": (encoding.layers, encoding.tokens, encoding.token_width)} if encoding.layers else {}
    return {"pooled": (encoding.width,), **tokens}


def is_whole(store: Store, video: Video) -> bool:
    try:
        store.pooled(video)
        if store.encoding.layers:
            store.tokens(video)
    except InputError:
        return False
    return True


def stored(store: Store, path: Path) -> Video | None:
    """The record at `path`, unless it is absent or damaged."""
    try:
        return read_video(path)
    except (FileNotFoundError, InputError):
        return None


def all_stored(store: Store) -> Iterator[Video]:
    return filter(None, (stored(store, path) for path in store.record_paths()))


def relink(store: Store, video: Video, source: Source) -> Video:
    """Give `video`'s features to `source`, which is the same file moved or touched."""
    moved = dataclasses.replace(
        video, source=source.path, modified_ns=source.modified_ns, relative=store.relative(source.path)
    )
    with _locked(store.folder, key_of(source.path)):
        _replace_record(store, moved)
    if video.source != source.path:
        store.record_path(video.source).unlink(missing_ok=True)
    return moved


def forget_changed(store: Store, path: str) -> None:
    """For a file that cannot be read: drop its unfinished rows, and features of what it used to be."""
    video = stored(store, store.record_path(path))
    if video and os.path.isfile(path) and not Source.of(path).matches(video):
        store.record_path(path).unlink(missing_ok=True)
        _remove_arrays(store, video)
    for rows in (store.folder / WORK).glob(f"{key_of(path)}.*.rows"):
        rows.unlink(missing_ok=True)


def resumable_rows(store: Store, source: Source) -> int:
    """How many of the video's rows an interrupted run has left."""
    counts = []
    for kind, row in row_shapes(store.encoding).items():
        try:
            rows = np.lib.format.open_memmap(_rows_path(store, source, kind), mode="r")
        except (OSError, ValueError, EOFError):
            return 0
        counts.append(len(rows) if rows.shape[1:] == row else 0)
    return min(counts)


class VideoWriter:
    """One video's rows, from row `first` on. They join the store in `commit`."""

    def __init__(self, store: Store, source: Source, first: int, files: dict[str, IO[bytes]]) -> None:
        self._store, self._source, self._files = store, source, files
        self.rows = self.safe_rows = first
        self._checked = time.monotonic()
        self._write_headers()
        for kind, row in row_shapes(store.encoding).items():
            files[kind].truncate(files[kind].tell() + 2 * first * int(np.prod(row)))
            files[kind].seek(0, os.SEEK_END)

    def append(self, arrays: dict[str, np.ndarray], repeats: list[int]) -> None:
        for kind, file in self._files.items():
            for row, count in zip(arrays[kind], repeats, strict=True):
                file.writelines([row.astype("<f2", copy=False).tobytes()] * count)
        self.rows += sum(repeats)
        if time.monotonic() - self._checked >= CHECKPOINT_SECONDS:
            self._checkpoint()

    def commit(self, duration: float, digest: str) -> Video:
        store, source = self._store, self._source
        self._checkpoint()
        array = _free_array(store, source)
        for kind, file in self._files.items():
            file.close()
            target = store.array_path(kind, array)
            target.parent.mkdir(exist_ok=True)
            _rows_path(store, source, kind).replace(target)
        of_file = source.size, source.modified_ns, digest, store.relative(source.path)
        _replace_record(store, video := Video(source.path, duration, self.rows, array, *of_file))
        return video

    def _checkpoint(self) -> None:
        """The headers count only rows that are on the disk."""
        for file in self._files.values():
            _sync(file)
        self._write_headers()
        for file in self._files.values():
            _sync(file)
            file.seek(0, os.SEEK_END)
        self.safe_rows, self._checked = self.rows, time.monotonic()

    def _write_headers(self) -> None:
        # NumPy pads a header so that its first axis can grow in place.
        for kind, row in row_shapes(self._store.encoding).items():
            self._files[kind].seek(0)
            header = {"descr": "<f2", "fortran_order": False, "shape": (self.rows, *row)}
            np.lib.format.write_array_header_1_0(self._files[kind], header)


@contextlib.contextmanager
def writing_video(store: Store, source: Source, first: int) -> Iterator[VideoWriter | None]:
    """A writer, or None if another process has taken the first `first` rows since they were counted."""
    paths = {kind: _rows_path(store, source, kind) for kind in row_shapes(store.encoding)}
    with _locked(store.folder, key_of(source.path)):
        if first and resumable_rows(store, source) < first:
            yield None
            return
        for stale in set((store.folder / WORK).glob(f"{key_of(source.path)}.*.rows")) - set(paths.values()):
            stale.unlink()
        writer = None
        try:
            with contextlib.ExitStack() as stack:
                mode = "r+b" if first else "wb"
                files = {kind: stack.enter_context(open(path, mode)) for kind, path in paths.items()}
                yield (writer := VideoWriter(store, source, first, files))
        finally:
            if not (writer.safe_rows if writer else first):
                for path in paths.values():
                    path.unlink(missing_ok=True)


def _rows_path(store: Store, source: Source, kind: str) -> Path:
    return store.folder / WORK / f"{key_of(source.path)}.{source.array}.{kind}.rows"


def _free_array(store: Store, source: Source) -> str:
    """A moved video keeps its arrays' name, which a copy put back in its old place would have too."""
    name = source.array
    if store.array_path("pooled", name).exists():
        taken = {video.array for video in all_stored(store) if video.source != source.path}
        while name in taken:
            name += "_"
    return name


def _replace_record(store: Store, video: Video) -> None:
    """The caller holds the lock of its source."""
    before = stored(store, path := store.record_path(video.source))
    _write_json(store.folder, path, dataclasses.asdict(video))
    if before and before.array != video.array:
        _remove_arrays(store, before)


def _remove_arrays(store: Store, video: Video) -> None:
    for kind in row_shapes(store.encoding):
        store.array_path(kind, video.array).unlink(missing_ok=True)


def _locked(folder: Path, name: str) -> FileLock:
    (folder / WORK).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / WORK / f"{name}.lock")


def _write_json(folder: Path, path: Path, content: dict[str, Any]) -> None:
    """The caller holds the lock of `path`."""
    draft = folder / WORK / f"{path.stem}.draft"
    try:
        with open(draft, "wb") as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")
            _sync(file)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
