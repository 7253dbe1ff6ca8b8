"""Counts the bytes that tensors hold and that collectives send, on real tensors or fake ones."""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# What a rank sends in a ring, in units of the largest tensor that the call has, less the rank's own share.
_TRAFFIC = {"allgather": 1, "reduce_scatter": 1, "alltoall": 1, "allreduce": 2}


class Meter(TorchDispatchMode):
    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0
        self.sent = 0.0
        for tensor in existing:
            self._note(tensor.untyped_storage())

    def _note(self, storage: Any) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def _forget(self, identity: int) -> None:
        self.held -= self.sizes.pop(identity)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as an operation on the local shards
        if operation.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
            size = max(x.nbytes for x in tree_leaves(args) if isinstance(x, Tensor)) * (1 - 1 / group.size())
            self.sent += sum(size * factor for name, factor in _TRAFFIC.items() if name in operation.name())
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not operation.name().startswith("prim"):
                self._note(tensor.untyped_storage())
        return result

    def __enter__(self) -> Self:
        """FSDP frees and regains a gathered parameter by resizing its storage, which is no operation."""
        resize = self.resize = torch.UntypedStorage.resize_

        def noted_resize(storage: Any, size: int) -> Any:
            resize(storage, size)
            self._note(storage)
            return storage

        torch.UntypedStorage.resize_ = noted_resize  # type: ignore[method-assign, assignment]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        torch.UntypedStorage.resize_ = self.resize  # type: ignore[method-assign]
        super().__exit__(*details)  # type: ignore[no-untyped-call]
