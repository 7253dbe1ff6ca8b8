"""Produces items on a background thread, ahead of their use."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Prefetcher(Iterator[T]):
    """Yields the items of an endless iterator in order. An error arrives in the place of the item that raised it."""

    def __init__(self, items: Iterator[T], depth: int = 4) -> None:
        self.items = items
        self.depth = depth
        self.pool = ThreadPoolExecutor(1, "prefetch")
        self.ahead: deque[Future[T]] = deque()
        self.refill()

    def refill(self) -> None:
        """Starts on the next items. Producing them holds the GIL, so call this just before you would wait anyway."""
        while len(self.ahead) < self.depth:
            self.ahead.append(self.pool.submit(next, self.items))

    def __next__(self) -> T:
        self.refill()  # in case the caller didn't
        return self.ahead.popleft().result()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
