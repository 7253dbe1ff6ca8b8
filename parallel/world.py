"""A rank's place in the job, and how ranks agree on values and on errors."""

import datetime
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from isotrain.common.errors import UserError, brief
from isotrain.parallel.edges.watchdog import Watchdog, all_groups

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place in the job. Every rank must call a method at the same point.

    These exchanges are for start-up and rare events. Those of every step are in `collectives.py`.
    """

    rank: int
    size: int
    device: torch.device
    started: float = field(default_factory=time.monotonic)
    device_memory: float = math.inf  # in bytes, for a GPU
    group: dist.ProcessGroup | None = None  # of all ranks, for a thread that can't use the default group
    watchdog: Watchdog | None = None  # of a job with several ranks
    nodes: int = 1
    on_exit: ExitStack = field(default_factory=ExitStack, compare=False)  # is closed when the job ends, in any way

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> str:
        """Names this rank's host, with torchrun's number for it."""
        place = f"rank {self.rank} on {socket.gethostname()}"
        return f"node {os.environ['GROUP_RANK']} ({place})" if "GROUP_RANK" in os.environ else place

    def set_timeout(self, minutes: float) -> None:
        """Sets how long a rank waits for the others in every process group that exists, and watches for stalls."""
        if self.watchdog is None:
            return
        timeout = datetime.timedelta(minutes=minutes)
        self.watchdog.store.set_timeout(timeout)  # NCCL waits there when a group is first used
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # before torch 2.14
        for group in all_groups():
            set_timeout(timeout, group)
        self.watchdog.start(timeout.total_seconds())

    def stop_watching(self) -> None:
        if self.watchdog:
            self.watchdog.stop()

    def max(self, value: float) -> float:
        if self.size == 1:
            return float(value)
        largest = upload(torch.tensor(value, dtype=torch.float64), self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.item()

    def gather(self, value: T) -> list[T]:
        """Gives every rank the values of all ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Gives the first rank the values of all ranks, and the others an empty list."""
        values = [value] * self.size if self.is_main else None
        if self.size > 1:
            dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def scatter(self, values: list[T]) -> T:
        """Gives each rank its own item of the first rank's list."""
        received = values[:1]
        if self.size > 1:
            dist.scatter_object_list(received, values, src=0, group=self.group)
        return received[0]

    def broadcast(self, value: T, source: int = 0) -> T:
        """Gives every rank the value of one."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, source, self.group)
        return values[0]

    def first(self, message: str | None) -> str | None:
        """Gives every rank the message of the first rank that has one."""
        source = -int(self.max(-self.size if message is None else -self.rank))
        return None if source == self.size else self.broadcast(message, source)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block raises a `UserError` on any rank, it does on all, and none is left waiting for another."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
            if self.nodes > 1 and not self.is_main:  # it is heard only if the first rank had no error
                message = f"On {self.node}: {message}"
        message = self.first(message)
        if message is not None:
            raise UserError(message)

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Refuses to go on if a rank has another value than the first rank for any name that both have."""
        first_node, first = self.broadcast((self.node, facts))
        differences = (
            f"The nodes differ in {name}: {self.node} has {brief(value, 200)}, and {first_node} has "
            f"{brief(first[name], 200)}. Give every node the same."
            for name, value in facts.items()
            if name in first and value != first[name]
        )
        if message := self.first(next(differences, None)):
            raise UserError(message)

    def on_main(self, action: Callable[[], T]) -> T:
        """Acts on the first rank alone, and gives every rank the result or the error."""
        result = None
        with self.sync_errors():
            if self.is_main:
                result = action()
        return cast(T, self.broadcast(result))


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a host tensor to the device without a wait. From pageable memory, the copy may wait for the GPU."""
    if tensor.device.type == device.type:
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
