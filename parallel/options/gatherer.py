"""Gathers Python objects in every step, for the runs whose ranks tell each other of their samples."""

import pickle
from typing import TypeVar

import torch
import torch.distributed as dist

from isotrain.parallel.world import upload

T = TypeVar("T")

_LENGTH_BYTES = 8
_HOST = torch.device("cpu")
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13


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
