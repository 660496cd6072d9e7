"""Where each video's or query's array is: a folder, a name pattern, one file for all, or a store."""

import abc
import contextlib
import functools
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike
from vtgfast.data.formats import SUFFIXES, ArrayFile, FeatureError, Stored, open_arrays
from vtgfast.data.naming import Names, is_absolute, may_be_one_video, require_plain
from vtgfast.data.store import Encoding, Store, is_store

MAX_FILES = 2_000_000  # listed under a folder, when an id is not a file's very name

PLACEHOLDER = re.compile(r"\{(?:vid|qid|id)\}")


class Role(NamedTuple):
    """What a source's arrays belong to."""

    noun: str
    placeholder: str
    dimensions: tuple[int, ...]  # of the arrays that fit
    usual_keys: tuple[str, ...] = ()


VIDEOS = Role("video", "{vid}", (2, 4))
QUERIES = Role("query", "{qid}", (2, 3), ("last_hidden_state", "token"))


class Source(abc.ABC):
    encoding: Encoding | None = None
    needs_cache = True  # False where reading again is as quick as a cache

    def __init__(self, title: str, role: Role, key: str = "") -> None:
        self.title, self.role = title, role
        self.name = os.path.abspath(title) + (f"::{key}" if key else "")
        self.found: dict[str, str] = {}
        self._claims: dict[str, list[str]] = defaultdict(list)

    def find(self, name: str) -> str:
        """The stored name that the id `name` means."""
        if name not in self.found:
            stored = self._find(name)
            for other in self._claims[stored]:
                if not may_be_one_video(name, other):
                    raise FeatureError(
                        f"{other!r} and {name!r} are two videos, but {self.title} has only {stored!r}",
                        "ambiguous",
                    )
            self._claims[stored].append(name)
            self.found[name] = stored
        return self.found[name]

    def duration(self, name: str) -> float | None:
        """The video's own, where it was recorded."""
        return None

    @abc.abstractmethod
    def open(self, name: str) -> contextlib.AbstractContextManager[Stored]: ...

    @abc.abstractmethod
    def _has(self, stored: str) -> bool: ...

    @abc.abstractmethod
    def _list(self) -> list[str]: ...

    @functools.cached_property
    def _names(self) -> Names:
        return Names(self._list())

    def _find(self, name: str) -> str:
        require_plain(name, self.title)
        spellings = [name, f"qid{name}", name.removeprefix("qid")] if self.role is QUERIES else [name]
        stored = None if is_absolute(name) else next(filter(self._has, spellings), None)
        if stored is None and self.role is VIDEOS:
            try:
                stored = self._names.resolve(name)
            except FeatureError as error:
                raise FeatureError(f"{self.title}: {error}", error.fault) from None
        if stored is None:
            raise FeatureError(
                f"{self.title}: no features of {self.role.noun} {name!r}{self._hint(name)}", "missing"
            )
        return stored

    def _hint(self, name: str) -> str:
        example = self._names.starting("")
        return "; it holds no arrays" if example is None else f"; its names are like {example!r}"

    def _pick(self, file: ArrayFile, keys: Mapping[str, str], wanted: str, place: str) -> Stored:
        """One of an id's arrays. `keys` has the file's key for each of their names."""
        if wanted := wanted or next((key for key in self.role.usual_keys if key in keys), ""):
            if wanted not in keys:
                has = some(filter(None, keys)) or "no named arrays"
                raise FeatureError(f"{place}: no array {wanted!r}; it has {has}")
            return file.get(keys[wanted])
        if not keys:
            raise FeatureError(f"{place}: it holds no array", "empty")
        fitting = [file.get(key) for key in keys.values()]
        if len(fitting) > 1:
            fitting = [one for one in fitting if one.is_numeric and len(one.shape) in self.role.dimensions]
        if len(fitting) > 1:
            fitting = [one for one in fitting if one.is_float]
        if len(fitting) != 1:
            raise FeatureError(f"{place}: pick one of its arrays ({some(keys)}) as {self.title}::KEY")
        return fitting[0]


class _Files(Source):
    """A file for each id. A plain folder is the pattern FOLDER/{id}, with any known suffix."""

    def __init__(self, path: str, key: str, role: Role) -> None:
        super().__init__(path, role, key)
        self._key, self._is_pattern = key, not os.path.isdir(path)
        pieces: list[str] = PLACEHOLDER.split(path) if self._is_pattern else [os.path.join(path, ""), ""]
        before, self._after = pieces[0], pieces[1:]
        folder, self._before = os.path.split(before)
        self._folder = Path(folder)
        if not self._folder.is_dir():
            raise InputError(f"{folder}: no such folder of features")
        self._suffixes = ("",) if self._after[-1].lower().endswith(SUFFIXES) else SUFFIXES
        self._listed: dict[str, Path] = {}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        stored = self.find(name)
        path = self._path(stored) or self._listed.get(stored)
        if path is None:
            raise FeatureError(f"{self.title}: the file of {stored!r} has gone", "missing")
        with contextlib.closing(open_arrays(path)) as file:
            yield self._pick(file, {key: key for key in file.keys}, self._key, str(path))

    def _path(self, stored: str) -> Path | None:
        base = os.path.join(self._folder, stored.join([self._before, *self._after]))
        return next((Path(base + suffix) for suffix in self._suffixes if os.path.isfile(base + suffix)), None)

    def _has(self, stored: str) -> bool:
        return self._path(stored) is not None

    def _list(self) -> list[str]:
        suffix = "|".join(map(re.escape, self._suffixes))
        pattern, seen = _regex([self._before, *self._after], f"(?i:{suffix})"), 0
        for folder, inner, files in os.walk(self._folder):
            inner[:] = [name for name in inner if not name.startswith(".")]
            if (seen := seen + len(inner) + len(files)) > MAX_FILES:
                raise InputError(
                    f"{self._folder}: it has more than {MAX_FILES:,} files; is it the right folder?"
                )
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self._folder).parts)
            for file in files:
                if not file.startswith("._") and (match := pattern.fullmatch(prefix + file)):  # macOS's twins
                    self._listed[match[1]] = Path(folder, file)
        return [stored for stored, path in self._listed.items() if os.path.isfile(path)]

    def _hint(self, name: str) -> str:
        longer = None if self._is_pattern else self._names.starting(name)
        if longer is None or longer == name or longer[len(name)].isalnum():
            return super()._hint(name)
        ending = longer.removeprefix(name) + self._listed[longer].suffix
        pattern = os.path.join(self.title, self.role.placeholder + ending)
        return f"; for names like {longer!r}, give the pattern '{pattern}'"


def _regex(pieces: list[str], ending: str = "") -> re.Pattern[str]:
    """For text that has one id, its first group, between all the `pieces`."""
    first, *rest = (re.escape(piece.replace(os.sep, "/")) for piece in pieces)
    return re.compile(first + "(.+)" + r"(?:\1)".join(rest) + ending, re.DOTALL)


class _OneFile(Source):
    """An array or a group for each id. The key names an array of each group, a group, or a pattern."""

    def __init__(self, path: str, key: str, role: Role) -> None:
        super().__init__(path, role, key)
        self._file, key = open_arrays(Path(path)), key.strip("/")
        weakref.finalize(self, self._file.close)
        if self._file.keys == [""]:
            raise InputError(f"{path}: it is one array; give the folder that has a file for each {role.noun}")
        self._entries: dict[str, dict[str, str]] = defaultdict(dict)
        pattern = _regex(PLACEHOLDER.split(key)) if PLACEHOLDER.search(key) else None
        for full in self._file.keys:
            if pattern:
                if match := pattern.fullmatch(full):
                    self._entries[match[1]][""] = full
            elif key and full.endswith(f"/{key}"):
                self._entries[full.removesuffix(f"/{key}")][""] = full
            elif not key or full.startswith(f"{key}/"):
                inner = full.removeprefix(f"{key}/")
                group, _, leaf = inner.rpartition("/")
                self._entries[inner][""] = full
                if group:
                    self._entries[group][leaf] = full
        if key and not self._entries:
            raise InputError(f"{path}: no array or group {key!r}; it has {some(self._file.keys)}")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        stored = self.find(name)
        yield self._pick(self._file, self._entries[stored], "", f"{self.title}, {stored}")

    def _has(self, stored: str) -> bool:
        return stored in self._entries

    def _list(self) -> list[str]:
        return list(self._entries)


class _InMemory(Source):
    needs_cache = False

    def __init__(self, arrays: Mapping[str, np.ndarray], role: Role) -> None:
        super().__init__("the arrays given", role)
        self._arrays, self.name = arrays, f"{self.title} ({id(arrays):#x})"

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        array = self._arrays[self.find(name)]
        yield Stored(
            f"the array of {name}", array.shape, array.dtype.name, lambda start, stop: array[start:stop]
        )

    def _find(self, name: str) -> str:
        return name if name in self._arrays else super()._find(name)

    def _has(self, stored: str) -> bool:
        return stored in self._arrays

    def _list(self) -> list[str]:
        return list(self._arrays)


class _Extracted(Source):
    """A store of `vtgfast extract`: its pooled vectors, or if `layered` the tokens that it has."""

    needs_cache = False

    def __init__(self, store: Store, layered: bool) -> None:
        super().__init__(str(store.folder), VIDEOS)
        self._store, self.encoding = store, store.encoding
        self._map = store.tokens if layered and store.encoding.layers else store.pooled
        self._ids = {video.source: vid for vid, video in store.videos.items()}

    def find(self, name: str) -> str:
        # The store knows whole paths, so it has already told apart all that can be.
        if name not in self.found:
            try:
                video = self._store.video(name)
            except InputError as error:
                raise FeatureError(str(error), "ambiguous") from None
            self.found[name] = self._ids[video.source] if video else super().find(name)
        return self.found[name]

    def duration(self, name: str) -> float:
        return self._store.videos[self.find(name)].duration

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        video = self._store.videos[stored := self.find(name)]
        try:
            shape = self._map(video).shape
        except InputError as error:
            raise FeatureError(str(error)) from None
        # Mapped anew for each read, or a long video's pages would pile up in the process.
        yield Stored(
            f"{self.title}, {stored}",
            shape,
            "float16",
            lambda start, stop: np.array(self._map(video)[start:stop]),
        )

    def _has(self, stored: str) -> bool:
        return stored in self._store.videos

    def _list(self) -> list[str]:
        return list(self._store.videos)


Features = PathLike | Store | Mapping[str, np.ndarray] | Source


def open_source(source: Features, role: Role = VIDEOS, *, layered: bool = False) -> Source:
    """What one entry of --features names, or a --text of per-query features."""
    if isinstance(source, Source):
        return source
    if isinstance(source, Store):
        return _Extracted(source, layered)
    if isinstance(source, Mapping):
        return _InMemory(source, role)
    path, _, key = os.fspath(source).partition("::")
    if is_store(path):
        if role is not VIDEOS:
            raise InputError(f"--text {path}: a store has no queries; leave --text out to use its encoder")
        if key:
            raise InputError(f"{source}: a store takes no key; features.layers chooses its arrays")
        return _Extracted(Store(path), layered)
    if os.path.isfile(path):
        return _OneFile(path, key, role)
    if os.path.isdir(path) or PLACEHOLDER.search(path):
        if not os.path.isdir(path) and ("{qid}" if role is VIDEOS else "{vid}") in path:
            raise InputError(f"{path}: a pattern for each {role.noun} takes {role.placeholder}")
        return _Files(path, key, role)
    advice = f"; a pattern takes {role.placeholder}" if re.search(r"[{*]", path) else ""
    raise InputError(f"{path}: no such folder or file of features{advice}")
