"""What the data code needs of the job's ranks, to do a piece of work once for all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    """This is the part of `parallel.World` that is used here. Every rank calls a method at the same point."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...

    def on_main(self, action: Callable[[], T]) -> T: ...

    def sync_errors(self) -> AbstractContextManager[None]: ...


class OneRank:
    """Stands for a process that does all the work itself."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_main(self, action: Callable[[], T]) -> T:
        return action()

    def sync_errors(self) -> AbstractContextManager[None]:
        return nullcontext()


def share_of(items: Sequence[T], ranks: Ranks) -> Sequence[T]:
    """Returns this rank's run of the items."""
    return items[len(items) * ranks.rank // ranks.size : len(items) * (ranks.rank + 1) // ranks.size]
