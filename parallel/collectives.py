"""What ranks exchange in every step, besides FSDP's tensors: sums and maxima, and in some runs Python objects."""

import itertools
import math
import pickle
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.parallel.world import World, upload

T = TypeVar("T")
Values = Mapping[Any, float | Tensor]  # by any name that can be hashed and pickled

_LENGTH_BYTES = 8
_HOST = torch.device("cpu")
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13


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
        # The buffer starts with a flag for new names, and a count of ranks comes before each value.
        self.places: dict[_Slot, slice] = {}
        self.length = 1

    def reduce(self, sums: Values, maxima: Values) -> dict[Any, Any]:
        """Returns every name that any rank passed. A scalar comes back as a float, and a tensor as an array."""
        values = {_Slot(name, False, np.shape(value)): value for name, value in sums.items()}
        values |= {_Slot(name, True, ()): value for name, value in maxima.items()}
        if self.world.size == 1:
            self._make_room(values)
        new_slots = [slot for slot in values if slot not in self.places]
        buffer = self._all_reduce(values, has_new_names=bool(new_slots))
        if buffer[0]:
            self._make_room(itertools.chain(*self.world.gather(new_slots)))
            buffer = self._all_reduce(values, has_new_names=False)
        return {
            slot.name: buffer[place].reshape(slot.shape) if slot.shape else float(buffer[place].max())
            for slot, place in self.places.items()
            if buffer[place.start - 1]
        }

    def _make_room(self, slots: Iterable[_Slot]) -> None:
        """A maximum has a place for each rank, which that rank alone fills, so the same sum carries it."""
        for slot in slots:
            if slot not in self.places:
                start = self.length + 1
                self.length = start + (self.world.size if slot.is_maximum else math.prod(slot.shape))
                self.places[slot] = slice(start, self.length)

    def _all_reduce(self, values: dict[_Slot, float | Tensor], has_new_names: bool) -> Any:
        host = np.zeros(self.length)
        host[0] = has_new_names
        on_device = []
        for slot, place in self.places.items():
            host[place.start - 1] = slot in values
            if slot.is_maximum:
                place = slice(place.start + self.world.rank, place.start + self.world.rank + 1)
            value = values.get(slot, -math.inf if slot.is_maximum else 0.0)
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device.append((place, value))
            else:
                host[place] = np.ravel(value)
        if self.world.size == 1 and not on_device:
            return host

        buffer = upload(torch.from_numpy(host), self.world.device)
        for place, value in on_device:
            buffer[place] = value.flatten()
        if self.world.size > 1:
            dist.all_reduce(buffer)
        return buffer.cpu().numpy()


class ObjectGatherer:
    """Gathers a Python object from each rank of a group, on the host or through the device's faster network.

    torch's `all_gather_object` exchanges the sizes first. This keeps a size that was large enough before, and gathers
    again only when an object has outgrown it.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device = _HOST) -> None:
        self.group = group
        self.device = device
        self.capacity = 0

    def gather(self, value: T) -> list[T]:
        payload = pickle.dumps(value)
        messages = self._exchange(payload)
        longest = max(int.from_bytes(message[:_LENGTH_BYTES]) for message in messages)
        if longest > self.capacity:
            self.capacity = longest * 3 // 2
            messages = self._exchange(payload)
        return [pickle.loads(message[_LENGTH_BYTES:]) for message in messages]  # which ignores the padding

    def _exchange(self, payload: bytes) -> list[memoryview]:
        message = len(payload).to_bytes(_LENGTH_BYTES) + payload[: self.capacity].ljust(self.capacity)
        sent = upload(torch.frombuffer(bytearray(message), dtype=torch.uint8), self.device)
        received = sent.new_empty(self.group.size() * len(message))
        _all_gather_single(received, sent, self.group)
        return [row.data for row in received.cpu().numpy().reshape(-1, len(message))]
