"""Does a model look at the video?"""

from vtgfast.training.auditing.command import audit

__all__ = ["audit"]
