"""The one attention function. A segment attends causally to itself and to its parent, and to nothing else."""

import inspect
import itertools
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from isotrain.data.batch import Segment
from isotrain.modeling.sdpa import Options, causal, segment_attention
from isotrain.parallel.sequence import gather_tokens, scatter_tokens
from isotrain.parallel.world import upload

NAME = "isotrain"
_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 groups heads without it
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


class Layout(Protocol):
    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """`q` is [T, heads, D]; `k` and `v` are [T, kv heads, D]; the result is shaped like `q`."""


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
    """The layout of one batch, shared by all layers.

    All that a compiled block reads of it is a tensor or a whole number, so one graph serves any boundaries. With
    `shared_prompts`, that includes a batch in which no segment happens to have a parent.
    """

    def __init__(
        self,
        segments: list[Segment],
        device: torch.device,
        flash: bool,
        group: dist.ProcessGroup | None = None,
        shared_prompts: bool = False,
    ) -> None:
        self.flash, self.group = flash, group
        # Causal masks align to the last key, so a parent's keys simply go before its child's own.
        visible = [[x] if x.parent is None else [segments[x.parent], x] for x in segments]
        self.query_lengths = [x.stop - x.start for x in segments]
        self.key_lengths = [sum(x.stop - x.start for x in parts) for parts in visible]
        self.longest_query, self.longest_key = max(self.query_lengths), max(self.key_lengths)
        self.query_offsets, self.key_offsets = _offsets(self.query_lengths), _offsets(self.key_lengths)
        if flash:
            self.flash_offsets = (upload(self.query_offsets, device), upload(self.key_offsets, device))
        self.key_index: Tensor | None = None
        if shared_prompts or self.key_lengths != self.query_lengths:
            spans = [torch.arange(x.start, x.stop) for parts in visible for x in parts]
            self.key_index = upload(torch.cat(spans), device)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if self.group is None:
            return self._attend(q, k, v, options)
        size = self.group.size()
        repeats = 1
        while k.shape[1] * repeats % size:  # too few KV heads to go round
            repeats += 1
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(size)[self.group.rank()])
        q, k, v = (gather_tokens(x, self.group) for x in (q, k, v))
        return scatter_tokens(self._attend(q, k, v, options), self.group)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if self.key_index is not None:
            k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        output: Tensor
        if self.flash and flash_is_exact(q, v, options):
            output = self._flash(q, k, v, options)
        elif torch.compiler.is_compiling() and not options.dropout:
            offsets = (self.query_offsets, self.key_offsets)
            output = segment_attention(q, k, v, options.sinks, *offsets, options.scale, options.window, options.softcap)
        else:
            output = self._each_segment(q, k, v, options)
        return output

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        window = (options.window - 1 if options.window else -1, 0)
        bounds = (*self.flash_offsets, self.longest_query, self.longest_key)
        grouping: dict[str, Any] = {"enable_gqa": True} if _VARLEN_HAS_GQA else {}
        return varlen_attn(q, k, v, *bounds, scale=options.scale, window_size=window, **grouping)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # so that no graph depends on the boundaries
    def _each_segment(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        parts = zip(q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths), strict=True)
        # A pair whose answers share no prompt has an empty segment.
        outputs = [causal(query, key, value, options) for query, key, value in parts if len(query)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.version.hip is None


def flash_is_exact(q: Tensor, v: Tensor, options: Options) -> bool:
    has_extras = options.dropout or options.softcap or options.sinks is not None
    return not has_extras and q.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
