"""Measurements behind docs/video.md."""
