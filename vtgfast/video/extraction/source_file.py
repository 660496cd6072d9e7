"""A video file's identity: where it is, and whether it has changed."""

import dataclasses
import functools
import hashlib
import os

from vtgfast.data.features.store import Video, key_of
from vtgfast.video.paths import absolute, plain_stem


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A video file as it is now."""

    given: str
    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, given: str) -> "SourceFile":
        status = os.stat(given)
        return cls(given, absolute(given), status.st_size, status.st_mtime_ns)

    @property
    def array(self) -> str:
        return f"{plain_stem(self.path)}-{key_of(f'{self.path} {self.size} {self.modified_ns}')}"

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        with open(self.path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def matches(self, video: Video) -> bool:
        return (self.size, self.modified_ns) == (video.size, video.modified_ns)
