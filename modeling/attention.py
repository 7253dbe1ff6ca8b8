"""The one attention function. A segment attends causally to itself and to its parent, and to nothing else."""

import functools
import inspect
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from isotrain.data.batch import Segment
from isotrain.parallel.sequence import gather_tokens, scatter_tokens

NAME = "isotrain"
_QUERY_BLOCK = 512  # where a mask or the scores must be written out, this many queries at a time
_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
# What models pass along that doesn't bear on attention. Anything else is refused, never ignored.
_BYSTANDERS = frozenset(
    [
        "position_ids",
        "use_cache",
        "cache_position",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "logits_to_keep",
        "is_causal",
    ]
)


class Unsupported(Exception):
    """The model's attention has a feature that this function lacks."""


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  # each query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that take part in the softmax and have no value


class Layout(Protocol):
    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """`q` is [T, heads, D]; `k` and `v` are [T, kv heads, D]; the result is shaped like `q`."""


@torch.compiler.disable  # type: ignore[untyped-decorator]  # so that compiled blocks never see the boundaries
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' calling convention: [1, heads, T, D] in, and [1, T, heads, D] out."""
    unknown = [name for name, given in others.items() if given is not None and name not in _BYSTANDERS]
    if layout is None or attention_mask is not None or unknown:
        raise Unsupported(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layout.attend(module, q, k, v, Options(scaling, dropout, sliding_window, softcap, s_aux)).unsqueeze(0), None


AttentionInterface.register(NAME, attention)


class Segments:
    """The layout of one batch, shared by all layers."""

    def __init__(
        self, segments: list[Segment], device: torch.device, flash: bool, group: dist.ProcessGroup | None = None
    ) -> None:
        self.segments, self.device, self.flash, self.group = segments, device, flash, group
        self.lengths = [segment.stop - segment.start for segment in segments]

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if self.group is None:
            return self._attend(q, k, v, options)
        size = self.group.size()
        if (copies := size // math.gcd(size, k.shape[1])) > 1:  # too few KV heads to go round
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(size)[self.group.rank()])
        q, k, v = (gather_tokens(x, self.group) for x in (q, k, v))
        return scatter_tokens(self._attend(q, k, v, options), self.group)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if self.flash and flash_is_exact(q, v, options):
            return self._flash(q, k, v, options)
        outputs = []
        keys, values = k.split(self.lengths), v.split(self.lengths)
        for segment, query, key, value in zip(self.segments, q.split(self.lengths), keys, values, strict=True):
            if segment.parent is not None:
                key, value = torch.cat([keys[segment.parent], key]), torch.cat([values[segment.parent], value])
            outputs += [causal(query, key, value, options)] if len(query) else []  # a pair may share nothing
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        query_starts, key_starts, longest_key, key_index = self._flash_plan
        if key_index is not None:  # the kernel aligns the causal mask to the end, so a parent's keys simply go first
            k, v = k[key_index], v[key_index]
        extra: dict[str, Any] = {"enable_gqa": True} if _VARLEN_HAS_GQA else {}
        if not _VARLEN_HAS_GQA:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        window = (options.window - 1 if options.window else -1, 0)
        bounds = (query_starts, key_starts, max(self.lengths), longest_key)
        output = varlen_attn(q, k, v, *bounds, scale=options.scale, window_size=window, **extra)
        assert isinstance(output, Tensor)
        return output

    @functools.cached_property
    def _flash_plan(self) -> tuple[Tensor, Tensor, int, Tensor | None]:
        seen = [[x] if x.parent is None else [self.segments[x.parent], x] for x in self.segments]
        key_lengths = [sum(x.stop - x.start for x in parts) for parts in seen]
        starts = [[0, *itertools.accumulate(lengths)] for lengths in (self.lengths, key_lengths)]
        query_starts, key_starts = torch.tensor(starts, dtype=torch.int32).to(self.device, non_blocking=True)
        index = None
        if key_lengths != self.lengths:
            index = torch.cat([torch.arange(x.start, x.stop) for parts in seen for x in parts])
            index = index.to(self.device, non_blocking=True)
        return query_starts, key_starts, max(key_lengths), index


def has_flash(device: torch.device, dtype: torch.dtype, deterministic: bool) -> bool:
    """The variable-length kernel makes no promise that its backward pass repeats."""
    return device.type == "cuda" and dtype == torch.bfloat16 and not deterministic and torch.version.hip is None


def flash_is_exact(q: Tensor, v: Tensor, options: Options) -> bool:
    has_extras = options.dropout or options.softcap or options.sinks is not None
    return not has_extras and q.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256


def causal(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """One segment, whose queries belong to the last of the keys."""
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    window = options.window or keys
    if queries == keys <= window and not options.softcap and options.sinks is None:
        return masked_attention(q, k, v, None, options).squeeze(0).transpose(0, 1)
    outputs = []
    for number, block in enumerate(q.split(_QUERY_BLOCK, 2)):
        first = keys - queries + number * _QUERY_BLOCK
        low, high = max(0, first - window + 1), first + block.shape[2]
        arguments = (block, k[:, :, low:high], v[:, :, low:high], window, options)
        # Recomputing the blocks of a long segment keeps its memory linear.
        is_long = queries > _QUERY_BLOCK and torch.is_grad_enabled()
        outputs.append(checkpoint(_banded, *arguments, use_reentrant=False) if is_long else _banded(*arguments))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1)


def _banded(q: Tensor, k: Tensor, v: Tensor, window: int, options: Options) -> Tensor:
    offset = k.shape[2] - q.shape[2]
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(offset).triu(offset - window + 1)
    return masked_attention(q, k, v, mask, options)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """[B, heads, T, D] throughout. No mask means causal."""
    is_plain = not options.softcap and options.sinks is None
    if q.shape[1] != k.shape[1] and (q.is_cuda or not is_plain):  # CUDA's memory-efficient kernel can't share KV heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if is_plain:
        return F.scaled_dot_product_attention(
            q, k, v, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=not q.is_cuda
        )
    assert mask is not None
    scores = (q @ k.mT).float() * (options.scale or q.shape[-1] ** -0.5)
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~mask, -math.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].to(v.dtype)
    return F.dropout(weights, options.dropout) @ v
