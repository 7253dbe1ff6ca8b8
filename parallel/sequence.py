"""Implements Ulysses sequence parallelism.

Each of n ranks holds a slice of the tokens. For attention, it exchanges that for a slice of the heads of all tokens.
"""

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
        return _all_to_all(gradient, ctx.group), None


_all_to_all: Callable[[Tensor, dist.ProcessGroup], Tensor] = _AllToAll.apply


def gather_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Exchanges this rank's tokens, [T / n, heads, D], for its heads of all tokens, [T, heads / n, D]."""
    pieces = x.unflatten(1, (group.size(), -1)).transpose(0, 1)  # [n, T / n, heads / n, D]
    received = _all_to_all(pieces, group)
    return received.flatten(0, 1)


def scatter_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Undoes `gather_tokens`: it exchanges [T, heads / n, D] for [T / n, heads, D]."""
    pieces = x.unflatten(0, (group.size(), -1))  # [n, T / n, heads / n, D]
    received = _all_to_all(pieces, group)
    return received.transpose(0, 1).flatten(1, 2)


def sum_parts(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns the sum of `part` over the group's ranks.

    Each rank goes on to compute the same loss from it, and backpropagates into its own part.
    """
    if group is None:
        return part
    total = part.detach().clone()
    dist.all_reduce(total, group=group)
    return total + (part - part.detach())  # the second term is zero, and carries the gradient
