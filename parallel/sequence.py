"""Ulysses sequence parallelism: ranks hold a slice of the tokens each, and trade it for a slice of the heads."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    """Sends piece i of the first dimension to rank i. The exchange is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, pieces: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        pieces = pieces.contiguous()
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradient, ctx.group), None


_exchange: Callable[[Tensor, dist.ProcessGroup], Tensor] = _AllToAll.apply


def gather_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[T / n, heads, D] to [T, heads / n, D]."""
    return _exchange(x.unflatten(1, (group.size(), -1)).transpose(0, 1), group).flatten(0, 1)


def scatter_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[T, heads / n, D] to [T / n, heads, D]."""
    return _exchange(x.unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)


def sum_parts(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum over ranks. Each goes on to compute the same loss from it, and backpropagates into its own part."""
    if group is None:
        return part
    total = part.detach().clone()
    dist.all_reduce(total, group=group)
    return total + (part - part.detach())
