"""From video files and a sentence to moments. Using it needs the `video` extra."""

from vtgfast.video.extraction import Extraction, extract
from vtgfast.video.moment import Moment
from vtgfast.video.removal import remove
from vtgfast.video.search import Library, find

__all__ = ["Extraction", "Library", "Moment", "extract", "find", "remove"]
