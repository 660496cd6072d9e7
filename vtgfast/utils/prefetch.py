"""A generator run ahead in a thread, by a bounded number of items."""

import collections
import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def prefetched(items: Generator[T, None, None], depth: int) -> Iterator[Iterator[T]]:
    """`items`, none of them None, up to `depth` ahead. Its errors reach the reader; leaving stops it."""
    pool = ThreadPoolExecutor(1, "vtgfast-prefetch")
    pending = collections.deque(pool.submit(next, items, None) for _ in range(depth))

    def take() -> T | None:
        pending.append(pool.submit(next, items, None))
        return pending.popleft().result()

    try:
        yield iter(take, None)
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()
