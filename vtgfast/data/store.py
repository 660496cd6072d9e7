"""The feature store that `vtgfast extract` writes.

    store.json            the format version, and the `Encoding` that every video shares
    videos/<key>.json     one `Video`; the key is a hash of its source's path
    pooled/<array>.npy    float16 [frames, width], of unit length
    tokens/<array>.npy    float16 [frames, layers, tokens, token_width], if the store keeps layers

Row i is the picture on screen at (i + 0.5) / fps seconds, and stands for i / fps to (i + 1) / fps.

A video's record is renamed into place after its arrays are whole, and new arrays get a new name. So a
reader never sees half a video, and processes that write different videos share no file.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np

from vtgfast.data.errors import InputError, brief, some
from vtgfast.data.files import PathLike

FORMAT = "vtgfast-store"
VERSION = 1
MANIFEST = "store.json"

_ARRAY_NAME = re.compile(r"\w[\w-]*")


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a store's features were made."""

    encoder: str  # a name on the Hugging Face hub, or a folder's absolute path
    fingerprint: str  # of the weights, so that it survives a move and notices a change
    fps: float
    width: int
    layers: int = 0
    tokens: int = 0
    token_width: int = 0


@dataclasses.dataclass(frozen=True)
class Video:
    """A stored video. `size`, `modified_ns` and `digest` (SHA-256) are of its file when it was read."""

    source: str  # an absolute path
    duration: float
    frames: int
    array: str
    size: int
    modified_ns: int
    digest: str
    relative: str = ""  # the source from the store's folder, with forward slashes; empty if there is no way


_Record = TypeVar("_Record", Encoding, Video)


def is_store(path: PathLike) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


class Store:
    """A store, with the videos that it had when they were first asked for."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        path = self.folder / MANIFEST
        if not is_store(folder):
            raise InputError(f"{folder}: not a feature store, as it has no {MANIFEST}")
        manifest = _read_object(path)
        if manifest.get("format") != FORMAT:
            raise InputError(f"{path}: not written by vtgfast extract")
        if manifest.get("version") != VERSION:
            raise InputError(
                f"{path}: the store has format version {brief(manifest.get('version'))}, and this "
                f"vtgfast reads version {VERSION}; upgrade vtgfast"
            )
        self.encoding = _parse(Encoding, manifest, path)
        if not (self.encoding.fps > 0 and self.encoding.width > 0):
            raise InputError(f"{path}: damaged ('fps' and 'width' must be above 0)")

    @functools.cached_property
    def videos(self) -> dict[str, Video]:
        """By id, in order. An id is the file's path from the deepest folder that holds them all."""
        records = sorted(map(read_video, self.record_paths()), key=lambda video: video.source)
        paths = [re.split(r"[/\\]" if video.source[1:2] == ":" else "/", video.source) for video in records]
        shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (lists of parts)
        return {"/".join(path[shared:]): video for path, video in zip(paths, records, strict=True)}

    def video(self, name: str) -> Video | None:
        """The video that `name` means: an id, or any end of its path, with or without the suffix.

        Letter case counts only where it tells two videos apart. An ambiguous name is an error.
        """
        if name in self.videos:
            return self.videos[name]
        parts = _parts(name)
        candidates = self._by_name.get(parts[-1].casefold(), []) if parts else []
        for fold in (str, str.casefold):
            ending = fold("/" + "/".join(parts))
            found = [vid for vid, paths in candidates if any(fold(path).endswith(ending) for path in paths)]
            if len(found) > 1:
                raise InputError(f"the video {name!r} is ambiguous: {self.folder} has {some(found)}")
            if found:
                return self.videos[found[0]]
        return None

    def locate(self, video: Video) -> str:
        """Where its file is now: beside the store as before, if the two were moved or copied together."""
        if video.relative and video.relative != self.relative(video.source):
            beside = os.path.normpath(os.path.join(self._real_folder, video.relative))
            if os.path.isfile(beside) and os.path.getsize(beside) == video.size:
                return beside
        return video.source

    def relative(self, source: str) -> str:
        """What a record of the file at `source` holds as `relative`."""
        folder, name = os.path.split(source)
        try:
            return Path(os.path.relpath(os.path.realpath(folder), self._real_folder), name).as_posix()
        except ValueError:  # on another drive
            return ""

    def pooled(self, video: Video) -> np.ndarray:
        """[frames, width], memory-mapped."""
        return self._array("pooled", video, self.encoding.width)

    def tokens(self, video: Video) -> np.ndarray:
        """[frames, layers, tokens, token_width], memory-mapped. The deepest layer is last."""
        encoding = self.encoding
        if not encoding.layers:
            raise InputError(f"{self.folder} keeps no layers; extract a store with --layers N")
        return self._array("tokens", video, encoding.layers, encoding.tokens, encoding.token_width)

    def array_path(self, kind: str, array: str) -> Path:
        return self.folder / kind / f"{array}.npy"

    def record_path(self, source: str) -> Path:
        return self.folder / "videos" / f"{key_of(source)}.json"

    def record_paths(self) -> list[Path]:
        # A copy made on a Mac may put a hidden file of its own beside each.
        return list(self.folder.glob("videos/[!.]*.json"))

    @functools.cached_property
    def _real_folder(self) -> str:
        return os.path.realpath(self.folder)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[str, tuple[str, str]]]]:
        """For each file name and stem: the ids, with their paths with and without the suffix."""
        table = defaultdict(list)
        for vid, video in self.videos.items():
            path = "/" + "/".join(_parts(video.source))
            paths = (path, os.path.splitext(path)[0])
            for name in {path.rpartition("/")[2].casefold() for path in paths}:
                table[name].append((vid, paths))
        return table

    def _array(self, kind: str, video: Video, *row: int) -> np.ndarray:
        path, shape = self.array_path(kind, video.array), (video.frames, *row)
        try:
            # Copy-on-write suits PyTorch, but a system may refuse it for a file as large as the tokens'.
            array = np.lib.format.open_memmap(path, mode="c" if kind == "pooled" else "r")
            if array.shape != shape or array.dtype != np.float16:
                raise ValueError(f"it is {array.dtype} {array.shape}, not float16 {shape}")
        except (OSError, ValueError, EOFError, OverflowError, TokenError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{path}: damaged ({reason}); extract {self.locate(video)} again") from None
        return array


def key_of(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:20]


def read_video(path: Path) -> Video:
    video = _parse(Video, _read_object(path), path)
    if not _ARRAY_NAME.fullmatch(video.array) or not video.frames or not video.duration:
        raise InputError(f"{path}: damaged ('array' must be a plain name; 'frames' and 'duration' above 0)")
    return video


def _parts(path: str) -> list[str]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path))
    return [part for part in parts if part not in ("", ".", "..")]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: damaged (not a JSON object)")
    return content


def _parse(kind: type[_Record], content: dict[str, Any], path: Path) -> _Record:
    """Unknown keys are passed over, so that a later release may add some within one version."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        value: Any = content.get(field.name, None if field.default is dataclasses.MISSING else field.default)
        fits = type(value) is field.type or (field.type is float and type(value) is int)
        if fits and field.type is not str and field.name != "modified_ns":
            fits = 0 <= value < math.inf
        if not fits:
            raise InputError(f"{path}: damaged ({field.name!r} is {brief(value)})")
        values[field.name] = value
    return kind(**values)
