"""Every id's array in one file."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vtgfast.data.features.arrays.source import PLACEHOLDER, Role, Source, id_regex
from vtgfast.data.features.formats import Stored, open_arrays
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import some


class OneFile(Source):
    """An array or a group for each id. The key names an array of each group, a group, or a pattern."""

    def __init__(self, path: str, key: str, role: Role) -> None:
        super().__init__(path, role, key)
        self._file, key = open_arrays(Path(path)), key.strip("/")
        self._lock = threading.RLock()  # readers share the file's position
        weakref.finalize(self, self._file.close)
        if self._file.keys == [""]:
            raise InputError(f"{path}: it is one array; give the folder that has a file for each {role.noun}")
        self._entries: dict[str, dict[str, str]] = defaultdict(dict)
        pattern = id_regex(PLACEHOLDER.split(key)) if PLACEHOLDER.search(key) else None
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
        with self._lock:
            yield self._pick(self._file, self._entries[stored], "", f"{self.title}, {stored}")

    def _has(self, stored: str) -> bool:
        return stored in self._entries

    def _list(self) -> list[str]:
        return list(self._entries)
