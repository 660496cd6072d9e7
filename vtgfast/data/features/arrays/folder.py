"""Arrays in a file for each id."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from vtgfast.data.features.arrays.source import PLACEHOLDER, Role, Source, id_regex
from vtgfast.data.features.formats import SUFFIXES, Stored, open_arrays
from vtgfast.utils.errors import FeatureError, InputError
from vtgfast.utils.paths import walk_files

MAX_FILES = 2_000_000  # listed under a folder, when an id is not a file's very name


class Folder(Source):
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
        pattern = id_regex([self._before, *self._after], f"(?i:{suffix})")
        for count, path in enumerate(map(Path, walk_files(self._folder))):
            if count == MAX_FILES:
                raise InputError(
                    f"{self._folder}: it has more than {MAX_FILES:,} files; is it the right folder?"
                )
            if (match := pattern.fullmatch(path.relative_to(self._folder).as_posix())) and path.is_file():
                self._listed[match[1]] = path
        return list(self._listed)

    def _hint(self, name: str) -> str:
        longer = None if self._is_pattern else self._names.starting(name)
        if longer is None or longer == name or longer[len(name)].isalnum():
            return super()._hint(name)
        ending = longer.removeprefix(name) + self._listed[longer].suffix
        pattern = os.path.join(self.title, self.role.placeholder + ending)
        return f"; for names like {longer!r}, give the pattern '{pattern}'"
