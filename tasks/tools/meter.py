"""Counts the bytes that tensors hold and that collectives send, on real tensors or fake ones."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# In a ring, a rank sends the call's largest tensor this many times, less its own share of that tensor.
_TRAFFIC = {"allgather": 1, "reduce_scatter": 1, "alltoall": 1, "allreduce": 2}


class Meter(TorchDispatchMode):
    """Watches every operation within its `with` block. The `existing` tensors count as held from the start."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}  # the bytes of each live storage, by its id
        self.held = 0  # the bytes that are held now
        self.phases = ["start"]  # the caller may name each part of its work, in one or more ways
        self.peaks: Counter[str] = Counter()  # the most bytes that were held at once, in each phase
        self.sent = 0.0  # the bytes that this rank has sent
        for tensor in existing:
            self._track(tensor.untyped_storage())

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)

    def _track(self, storage: Any) -> None:
        """Counts a storage at its present size, until it is freed."""
        storage_id = id(storage)
        if storage_id not in self.sizes:
            weakref.finalize(storage, self._forget, storage_id)
        old_size = self.sizes.get(storage_id, 0)
        new_size = storage.nbytes()
        self.sizes[storage_id] = new_size
        self.held += new_size - old_size
        for phase in self.phases:
            self.peaks[phase] = max(self.peaks[phase], self.held)

    def _forget(self, storage_id: int) -> None:
        self.held -= self.sizes.pop(storage_id)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as an operation on the local shards
        if operation.namespace == "c10d":
            self.sent += _bytes_sent(operation.name(), args)
        elif operation.name() == "isotrain::exchange_rows":  # no mode sees the all-to-all inside it
            tensors, splits, *_ = args
            self.sent += sum(rows.nbytes for rows in tensors) * (1 - 1 / splits.shape[1])
        result = operation(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and not operation.name().startswith("prim"):
                self._track(output.untyped_storage())
        return result

    def __enter__(self) -> Self:
        # FSDP frees and regains a gathered parameter by resizing its storage, which a dispatch mode doesn't see.
        self.original_resize = torch.UntypedStorage.resize_

        def tracked_resize(storage: Any, size: int) -> Any:
            self.original_resize(storage, size)
            self._track(storage)
            return storage

        torch.UntypedStorage.resize_ = tracked_resize  # type: ignore[method-assign, assignment]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        torch.UntypedStorage.resize_ = self.original_resize  # type: ignore[method-assign]
        super().__exit__(*details)  # type: ignore[no-untyped-call]


def _bytes_sent(operation_name: str, args: Any) -> float:
    """Returns the bytes that one rank sends in a collective with these arguments."""
    boxed_group = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
    ranks: int = dist.ProcessGroup.unbox(boxed_group).size()
    largest = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    for collective, times in _TRAFFIC.items():
        if collective in operation_name:
            return largest * (1 - 1 / ranks) * times
    return 0.0
