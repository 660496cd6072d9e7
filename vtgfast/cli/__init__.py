"""The `vtgfast` command."""

from vtgfast.cli.entry import main

__all__ = ["main"]
