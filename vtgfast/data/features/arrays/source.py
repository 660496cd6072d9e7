"""What every source of arrays does: find the stored name that an id means, and open its array."""

import abc
import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from vtgfast.data.features.formats import ArrayFile, Stored
from vtgfast.data.features.formats.torch_file import as_numpy
from vtgfast.data.features.store import Encoding
from vtgfast.data.labels.naming import Names, is_absolute, may_be_one_video, require_plain
from vtgfast.utils.errors import FeatureError, located
from vtgfast.utils.phrases import some

PLACEHOLDER = re.compile(r"\{(?:vid|qid|id)\}")  # as in clip/{vid}.npz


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

    def __str__(self) -> str:
        return self.title

    def find(self, name: str) -> str:
        """The stored name that the id `name` means."""
        if name not in self.found:
            if (stored := self._find(name)) is None:
                raise FeatureError(
                    f"{self.title}: no features of {self.role.noun} {name!r}{self._hint(name)}", "missing"
                )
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

    def _find(self, name: str) -> str | None:
        require_plain(name, self.title)
        as_qid = [f"qid{name}", name.removeprefix("qid"), f"{name}.0"]  # a table's qid 7.0 is read as 7
        spellings = [name, *as_qid] if self.role is QUERIES else [name]
        stored = None if is_absolute(name) else next(filter(self._has, spellings), None)
        if stored is None and self.role is VIDEOS:
            with located(self.title):
                return self._names.resolve(name)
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
        usable = [file.get(key) for key in keys.values()]
        if len(usable) > 1:
            usable = [one for one in usable if one.is_numeric and len(one.shape) in self.role.dimensions]
        if len(usable) > 1:
            usable = [one for one in usable if one.is_float]
        if len(usable) != 1:
            raise FeatureError(f"{place}: pick one of its arrays ({some(keys)}) as {self.title}::KEY")
        return usable[0]


def id_regex(pieces: list[str], ending: str = "") -> re.Pattern[str]:
    """For text that has one id, its first group, between all the `pieces`."""
    first, *rest = (re.escape(piece.replace(os.sep, "/")) for piece in pieces)
    return re.compile(first + "(.+)" + r"(?:\1)".join(rest) + ending, re.DOTALL)


class InMemory(Source):
    """Arrays or tensors that a Python caller already holds, by id."""

    needs_cache = False

    def __init__(self, arrays: Mapping[Any, Any], role: Role) -> None:
        super().__init__("the arrays given", role)
        self._arrays, self.name = arrays, f"{self.title} ({id(arrays):#x})"
        self._keys = {str(key): key for key in arrays}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        array, place = self._arrays[self._keys[self.find(name)]], f"the array of {name}"
        if isinstance(array, torch.Tensor):
            dtype = str(array.dtype).removeprefix("torch.")
            yield Stored(
                place, tuple(array.shape), dtype, lambda start, stop: as_numpy(array[start:stop].cpu())
            )
        elif hasattr(array, "dtype"):
            yield Stored(
                place, array.shape, np.dtype(array.dtype).name, lambda start, stop: array[start:stop]
            )
        else:
            raise FeatureError(f"{place} must be a NumPy array or a tensor, not {type(array).__name__}")

    def _find(self, name: str) -> str | None:
        return name if name in self._keys else super()._find(name)

    def _has(self, stored: str) -> bool:
        return stored in self._keys

    def _list(self) -> list[str]:
        return list(self._keys)
