"""Changing a setting of the whole process for a while, from any number of threads."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Override:
    """An attribute that has the value of the latest block still open, and its own when none is.

    Blocks in different threads may end in any order, so none can simply put back what it found.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._original: Any = None
        self._open: dict[object, Any] = {}

    def find_owner(self) -> object:
        """Whose attribute to change. Asked whenever a block opens and no other is open."""
        return self._owner

    @contextlib.contextmanager
    def __call__(self, value: Any) -> Iterator[None]:
        block = object()
        with _lock:
            if not self._open:
                self._owner = self.find_owner()
                self._original = getattr(self._owner, self._name)
            setattr(self._owner, self._name, value)
            self._open[block] = value
        try:
            yield
        finally:
            with _lock:
                del self._open[block]
                setattr(self._owner, self._name, next(reversed(self._open.values()), self._original))
