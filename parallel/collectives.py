"""The exchanges that every step makes, at one collective each, and gathering for an export at the first rank's pace."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.parallel.edges.tensors import full_tensor
from isotrain.parallel.world import World, upload

Values = Mapping[Any, float | Tensor]  # by any name that can be hashed and pickled


_SIGNS_IN_TIMEOUT = 60  # so often that the watchdog sees no stall either
_BUSY, _GATHER, _DONE = "busy", "gather", "done"

Gather = Callable[[Tensor], Tensor]


class _Slot(NamedTuple):
    """A named value's place in the buffer that is reduced."""

    name: Hashable
    is_maximum: bool
    shape: tuple[int, ...]


class Reducer:
    """Sums named values over all ranks, or takes their maxima, with one all-reduce and one read from the device.

    Ranks may pass different names, in any order. They share a list of all the names seen so far, which gives each one
    its place in the buffer. A call that brings a new name extends the list and reduces again. Values travel as fp64,
    which is exact for whole numbers up to 2**53.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.slots: list[_Slot] = []

    def reduce(self, sums: Values, maxima: Values) -> dict[Any, Any]:
        """Returns every name that any rank passed. A scalar comes back as a float, and a tensor as an array."""
        values = {_Slot(name, False, np.shape(value)): value for name, value in sums.items()}
        values |= {_Slot(name, True, ()): value for name, value in maxima.items()}
        new_slots = [slot for slot in values if slot not in self.slots]
        if self.world.size == 1:
            self.slots += new_slots
            new_slots = []

        buffer = self._all_reduce(values, has_new_names=bool(new_slots))
        if buffer[0]:
            for slots_of_rank in self.world.gather(new_slots):
                self.slots += [slot for slot in slots_of_rank if slot not in self.slots]
            buffer = self._all_reduce(values, has_new_names=False)

        results: dict[Any, Any] = {}
        for slot, (start, stop) in self._spans().items():
            ranks_with_value, reduced = buffer[start - 1], buffer[start:stop]
            if not ranks_with_value:
                continue
            if slot.shape:
                results[slot.name] = reduced.reshape(slot.shape)
            else:
                results[slot.name] = float(reduced.max())
        return results

    def _spans(self) -> dict[_Slot, tuple[int, int]]:
        """Lays the buffer out. It starts with a flag for new names, and a count of ranks comes before each value.

        A maximum has a place for each rank, which that rank alone fills, so the same sum carries it.
        """
        spans = {}
        stop = 1
        for slot in self.slots:
            start = stop + 1
            stop = start + (self.world.size if slot.is_maximum else math.prod(slot.shape))
            spans[slot] = (start, stop)
        return spans

    def _all_reduce(self, values: dict[_Slot, float | Tensor], has_new_names: bool) -> Any:
        spans = self._spans()
        host = np.zeros(max((stop for _, stop in spans.values()), default=1))
        host[0] = has_new_names
        on_device = []
        for slot, (start, stop) in spans.items():
            host[start - 1] = slot in values
            if slot.is_maximum:
                start, stop = start + self.world.rank, start + self.world.rank + 1
            value = values.get(slot, -math.inf if slot.is_maximum else 0.0)
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device.append((start, stop, value))
            else:
                host[start:stop] = np.ravel(value)
        if self.world.size == 1 and not on_device:
            return host

        buffer = upload(torch.from_numpy(host), self.world.device)
        for start, stop, value in on_device:
            buffer[start:stop] = value.flatten()
        if self.world.size > 1:
            dist.all_reduce(buffer)
        return buffer.cpu().numpy()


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


def __getattr__(name: str) -> Any:
    if name != "ObjectGatherer":
        raise AttributeError(name)
    return getattr(__import__("isotrain.parallel.options.gatherer", fromlist=[name]), name)
