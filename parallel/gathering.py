"""Gathers tensors at the first rank's pace, which may be slower than any time-out while it writes them to disk."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from torch import Tensor

from isotrain.parallel.tensors import full_tensor
from isotrain.parallel.world import World

_SIGNS_IN_TIMEOUT = 60  # so often that the watchdog sees no stall either
_BUSY, _GATHER, _DONE = "busy", "gather", "done"

Gather = Callable[[Tensor], Tensor]


class _Done(Exception):
    """The first rank has left the block."""


def paced_gathering(world: World, timeout_seconds: float) -> AbstractContextManager[Gather]:
    """Gives a `full_tensor` for all ranks to call in the block, which must hold no other collective.

    A thread of the first rank keeps telling the others that it is busy, so they time out only if it dies or freezes.
    They leave the block when it does.
    """
    if world.is_main:
        return _leading(world, timeout_seconds / _SIGNS_IN_TIMEOUT)
    return _following(world)


@contextmanager
def _leading(world: World, interval: float) -> Iterator[Gather]:
    turn = threading.Lock()  # the two threads' collectives must not interleave
    has_ended = threading.Event()

    def show_life() -> None:
        with suppress(RuntimeError):  # a rank has gone, which the main thread is about to find too
            while not has_ended.wait(interval):
                with turn:
                    world.broadcast(_BUSY)

    def gather(tensor: Tensor) -> Tensor:
        with turn:
            world.broadcast(_GATHER)
            return full_tensor(tensor)

    thread = threading.Thread(target=show_life, name="export", daemon=True)
    thread.start()
    try:
        yield gather
    finally:
        has_ended.set()
        thread.join()
        with suppress(RuntimeError):  # it would hide the error that is leaving the block
            world.broadcast(_DONE)


@contextmanager
def _following(world: World) -> Iterator[Gather]:
    def wait_for_turn() -> None:
        word = _BUSY
        while word == _BUSY:
            word = world.broadcast(word)
        if word == _DONE:
            raise _Done

    def gather(tensor: Tensor) -> Tensor:
        wait_for_turn()
        return full_tensor(tensor)

    with suppress(_Done):
        yield gather
        wait_for_turn()
