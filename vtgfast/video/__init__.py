"""From video files and a sentence to moments. Using it needs the `video` extra."""

from vtgfast.video.extraction.command import Extraction, extract
from vtgfast.video.extraction.removal import remove
from vtgfast.video.search.library import Library, find
from vtgfast.video.search.moments import Moment

__all__ = ["Extraction", "Library", "Moment", "extract", "find", "remove"]
