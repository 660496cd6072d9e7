"""What `find` returns."""

import dataclasses

from vtgfast.reports.moments import clock
from vtgfast.video.phrases import printable


@dataclasses.dataclass(frozen=True)
class Moment:
    """`video` is the file's path, and the times are in seconds."""

    video: str
    start: float
    end: float
    score: float

    def __str__(self) -> str:
        return f"{clock(self.start)} - {clock(self.end)}  {self.score:.3f}  {printable(self.video)}"
