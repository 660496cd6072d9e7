"""Files that a store already holds under another name or time, which need no encoding."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Sequence

from vtgfast.data.features.store import Encoding, Store, Video
from vtgfast.utils.errors import InputError
from vtgfast.video.extraction import records
from vtgfast.video.extraction.source_file import SourceFile
from vtgfast.video.paths import absolute


def _shared_ending(one: str, other: str) -> int:
    return len(os.path.commonprefix([one[::-1], other[::-1]]))  # noqa: RUF071 (letters will do)


class MovedVideos:
    """Finds the stored video that a file is the same as, byte for byte, after a move or a touch."""

    def __init__(self, store: Store, files: Sequence[str]) -> None:
        self._store, self._files = store, files

    @functools.cached_property
    def _by_size(self) -> dict[int, dict[Video, str]]:
        """With each one's place now. A file that is being extracted keeps its own record."""
        given, table = set(map(absolute, self._files)), defaultdict[int, dict[Video, str]](dict)
        for video in records.all_stored(self._store):
            own = video.source in given
            table[video.size][video] = video.source if own else self._store.locate(video)
        return table

    def take(self, source: SourceFile) -> Video | None:
        alike = self._by_size[source.size]
        free = [v for v, at in alike.items() if not os.path.exists(at) or os.path.samefile(at, source.path)]
        digest = source.digest() if free else None
        # Of identical files, each takes the record whose path ends most like its own.
        for video in sorted(free, key=lambda video: -_shared_ending(video.source, source.path)):
            if video.digest == digest and records.is_whole(self._store, video):
                del alike[video]
                return video
        return None


class StoredCopies:
    """Finds a stored video with a file's bytes, whose rows are those that `encoding` would give."""

    def __init__(self, stores: Sequence[Store], encoding: Encoding, files: Sequence[str]) -> None:
        self._encoding, self._files = encoding, files
        self._stores = [
            store
            for store in stores
            if store.encoding.fps == encoding.fps and encoding.layers in (0, store.encoding.layers)
        ]

    @functools.cached_property
    def _by_size(self) -> dict[int, list[tuple[Store, Video]]]:
        given, table = set(map(absolute, self._files)), defaultdict(list)
        for store in self._stores:
            for video in records.all_stored(store):
                # If its own file has changed, this extraction will delete its rows.
                with contextlib.suppress(OSError):
                    if video.source not in given or SourceFile.of(video.source).matches(video):
                        table[video.size].append((store, video))
        return table

    def find(self, source: SourceFile) -> tuple[Store, Video] | None:
        digest = functools.cache(source.digest)
        for store, video in self._by_size.get(source.size, ()):
            if (video.source == source.path and source.matches(video)) or video.digest == digest():
                with contextlib.suppress(InputError):  # damaged, so the file is encoded after all
                    for kind in self._encoding.row_shapes:
                        store.verify(kind, video)
                    return store, video
        return None
