"""Ulysses sequence parallelism: each of n ranks holds a slice of a batch's tokens, and so some of its targets.

For attention, a rank exchanges that slice for a slice of the heads of all tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.common.errors import UserError
from isotrain.modeling.attention import AttentionLayout, Options
from isotrain.modeling.edges.hf_config import HFConfig, layer_values
from isotrain.modeling.model import OwnTokens, Places
from isotrain.parallel.world import upload


class TokenSlice(OwnTokens):
    """Gives this rank its slice of the tokens, and every rank of the group the results of all."""

    def __init__(self, group: dist.ProcessGroup, hf_config: HFConfig) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        for heads in layer_values(hf_config, "num_attention_heads"):
            if heads and heads % group.size():
                raise UserError(f"train.accelerator.ulysses_size must divide the model's {heads} attention heads.")

    def of(self, values: Tensor) -> Tensor:
        return values.chunk(self.group.size())[self.group.rank()]

    def whole(self, values: Tensor) -> Tensor:
        return _all_to_all(values.expand(self.ranks, *values.shape), self.group).flatten(0, 1)

    def layout(self, segments: AttentionLayout) -> AttentionLayout:
        return _OwnHeads(segments, self.group)

    def select(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Places]:
        owners = np.array(tokens.tolist(), np.int64) // len(states)  # in numpy, which `isotrain plan` doesn't fake
        own = torch.from_numpy(np.flatnonzero(owners == self.group.rank()))
        return states.index_select(0, upload(tokens[own] % len(states), states.device)), own

    def total(self, part: Tensor) -> Tensor:
        """Each rank goes on to compute the same loss from the sum, and backpropagates into its own part."""
        total = part.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (part - part.detach())  # the second term is zero, and carries the gradient

    def totals(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        names = sorted(sums)
        totals = self.total(torch.stack([sums[name] for name in names]))
        return sums | {name: totals[index].clone() for index, name in enumerate(names)}

    def assemble(self, values: Tensor, own: Places, count: int) -> Tensor:
        assert isinstance(own, Tensor)
        return self.total(values.new_zeros(count).index_copy(0, upload(own, values.device), values))


@dataclass
class _OwnHeads:
    """Is a layout in which each rank attends over all tokens, for its share of the heads."""

    segments: AttentionLayout
    group: dist.ProcessGroup

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        ranks = self.group.size()
        # KV heads are repeated until they divide between the ranks.
        repeats = 1
        while (k.shape[1] * repeats) % ranks:  # `math.gcd` would break a compiled block's graph
            repeats += 1
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(ranks)[self.group.rank()])
        q, k, v = (self._exchange(x, cut=1, joined=0) for x in (q, k, v))  # [T / n, heads, D] to [T, heads / n, D]
        return self._exchange(self.segments.attend(module, q, k, v, options), cut=0, joined=1)

    def _exchange(self, x: Tensor, cut: int, joined: int) -> Tensor:
        """Cuts one dimension into a piece for each rank, and joins the pieces that arrive along another."""
        pieces = x.unflatten(cut, (self.group.size(), -1)).movedim(cut, 0)
        return _all_to_all(pieces, self.group).movedim(0, joined).flatten(joined, joined + 1)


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
