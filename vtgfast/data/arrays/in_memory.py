"""Arrays that a Python caller already holds, by id."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from vtgfast.data.arrays.source import Role, Source
from vtgfast.data.formats import Stored


class InMemory(Source):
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

    def _find(self, name: str) -> str | None:
        return name if name in self._arrays else super()._find(name)

    def _has(self, stored: str) -> bool:
        return stored in self._arrays

    def _list(self) -> list[str]:
        return list(self._arrays)
