"""A generator run ahead in a thread, by a bounded number of items."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")


@contextlib.contextmanager
def prefetched(items: Generator[_Item, None, None], depth: int) -> Iterator[Iterator[_Item]]:
    """What the generator raises is raised to its reader. Leaving the block stops the thread."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            with contextlib.closing(items):
                for item in items:
                    ready.put((item, None))
                    if stopped.is_set():
                        return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    def consume() -> Iterator[_Item]:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield item

    thread = threading.Thread(target=produce, name="vtgfast-decode", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        while thread.is_alive():
            with contextlib.suppress(queue.Empty):
                ready.get_nowait()
            thread.join(0.01)
