"""The arrays of a store that `vtgfast extract` wrote."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from vtgfast.data.features.arrays.source import VIDEOS, Source
from vtgfast.data.features.formats import Stored
from vtgfast.data.features.store import Store
from vtgfast.utils.errors import located


class StoreSource(Source):
    """Its pooled vectors, or if `layered` the tokens that it has."""

    needs_cache = False

    def __init__(self, store: Store, layered: bool) -> None:
        super().__init__(str(store.folder), VIDEOS)
        self._store, self.encoding = store, store.encoding
        self._kind = "tokens" if layered and store.encoding.layers else "pooled"
        self._videos = store.videos

    def duration(self, name: str) -> float:
        return self._videos[self.find(name)].duration

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Stored]:
        video = self._videos[stored := self.find(name)]

        def rows(start: int, stop: int) -> np.ndarray:
            self._store.verify(self._kind, video)
            # Mapped anew for each read, or a long video's pages would pile up in the process.
            return np.array(self._store.array(self._kind, video)[start:stop])

        mapped = functools.partial(self._store.array, self._kind, video)
        yield Stored(f"{self.title}, {stored}", mapped().shape, "float16", rows, mapped)

    def _find(self, name: str) -> str | None:
        with located(self.title):
            video = self._store.video(name)
        return None if video is None else self._store.ids[video.source]

    def _has(self, stored: str) -> bool:
        return stored in self._videos

    def _list(self) -> list[str]:
        return list(self._videos)
