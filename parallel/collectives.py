"""The one collective of a step, besides FSDP's: it carries all of the step's sums and maxima."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.parallel.world import World, upload

Values = Mapping[Any, float | Tensor]  # by any name that can be hashed and pickled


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
