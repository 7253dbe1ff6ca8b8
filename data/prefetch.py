"""Producing items on a background thread, ahead of their use."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def prefetch(items: Iterator[T], depth: int = 4) -> Iterator[Iterator[T]]:
    """The items of an endless iterator, in order. An error arrives in the place of the item that raised it."""
    pool = ThreadPoolExecutor(1, "prefetch")
    ahead = deque(pool.submit(next, items) for _ in range(depth))

    def take() -> T:
        ahead.append(pool.submit(next, items))
        return ahead.popleft().result()

    try:
        yield iter(take, None)
    finally:
        pool.shutdown(cancel_futures=True)
