"""From video files and a sentence to moments. Using it needs the `video` extra."""

from vtgfast.video.extraction.command import Extraction, extract
from vtgfast.video.extraction.removal import remove
from vtgfast.video.search.library import Library, find
from vtgfast.video.search.moments import Moment
from vtgfast.video.search.prediction import predict
from vtgfast.video.search.windows import find_windows

__all__ = ["Extraction", "Library", "Moment", "extract", "find", "find_windows", "predict", "remove"]
