"""Measurements behind docs/video.md and docs/performance.md."""
