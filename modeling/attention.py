"""The one attention function that packed models use: variable-length flash attention, or SDPA for each segment.

A segment attends causally to itself and to its parent, and to nothing else.
"""

import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from isotrain.data.batch import Segment
from isotrain.parallel.world import upload

NAME = "isotrain"
_QUERY_BLOCK = 512  # where a mask or the scores must be written out, this many queries at a time
# Models pass these along, and they don't bear on attention. Any other argument is refused, never ignored.
_IRRELEVANT_ARGUMENTS = frozenset(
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
        "sequences",  # ours, for a hybrid model's other layers
    ]
)

# torch 2.11 groups heads without being asked to.
GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class Options:
    """Holds what a layer asks of its attention, besides the queries, keys and values."""

    scale: float | None = None  # None stands for one over the square root of D
    dropout: float = 0.0
    window: int | None = None  # each query sees this many keys, its own included
    softcap: float | None = None  # tanh keeps the scores within plus and minus this
    sinks: Tensor | None = None  # [heads] logits that take part in the softmax and have no value


class Unsupported(Exception):
    """The model's attention has a feature that this function lacks."""


class AttentionLayout(Protocol):
    """A layout knows which of the tokens may attend to which: a batch's `Segments`, or the sampler's KV cache."""

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """`q` is [T, heads, D]; `k` and `v` are [T, kv heads, D]; the result is shaped like `q`."""


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    layout: AttentionLayout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Passes a layer's attention on to the layout.

    It follows transformers' calling convention: [1, heads, T, D] in, and [1, T, heads, D] out.
    """
    for name, argument in others.items():
        if argument is not None and name not in _IRRELEVANT_ARGUMENTS:
            raise Unsupported(f"its attention takes {name}")
    if layout is None or attention_mask is not None:
        raise Unsupported("its attention takes a mask of its own")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    options = Options(scale=scaling, dropout=dropout, window=sliding_window, softcap=softcap, sinks=s_aux)
    return layout.attend(module, q, k, v, options).unsqueeze(0), None


AttentionInterface.register(NAME, attention)


class Segments:
    """Holds the layout of one batch, which all layers share.

    All that a compiled block reads of it is a tensor or an integer, so one graph serves any boundaries. With
    `shared_prompts`, that includes a batch in which no segment happens to have a parent.
    """

    def __init__(
        self, segments: list[Segment], device: torch.device, flash: bool, shared_prompts: bool = False
    ) -> None:
        self.flash = flash
        # Causal masks align to the last key, so a parent's keys simply go before its child's own.
        keys = [[own] if own.parent is None else [segments[own.parent], own] for own in segments]
        self.query_lengths = [segment.stop - segment.start for segment in segments]
        self.key_lengths = [sum(segment.stop - segment.start for segment in parts) for parts in keys]
        self.offsets = (_offsets(self.query_lengths), _offsets(self.key_lengths))
        if flash:
            self.device_offsets = (upload(self.offsets[0], device), upload(self.offsets[1], device))
            self.longest = (max(self.query_lengths), max(self.key_lengths))
        self.key_index: Tensor | None = None  # the token of each key, where a parent's keys are repeated
        if shared_prompts or self.key_lengths != self.query_lengths:
            key_tokens = [torch.arange(segment.start, segment.stop) for parts in keys for segment in parts]
            self.key_index = upload(torch.cat(key_tokens), device)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Attends within the segments, with the fastest kernel that supports the options."""
        if self.key_index is not None:
            k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        output: Tensor
        if self.flash and flash_is_exact(q, v, options):
            output = flash_attention(q, k, v, self, options)
        elif torch.compiler.is_compiling() and not options.dropout:
            from isotrain.modeling.options.compiler import segment_attention

            settings = (options.scale, options.window, options.softcap)
            output = segment_attention(q, k, v, options.sinks, *self.offsets, *settings)
        else:
            output = self._each_segment(q, k, v, options)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # so that no graph depends on the boundaries
    def _each_segment(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        parts = zip(q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths), strict=True)
        # A pair whose answers share no prompt has an empty segment.
        outputs = [causal(query, key, value, options) for query, key, value in parts if len(query) > 0]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _offsets(lengths: list[int]) -> Tensor:
    """Returns where each segment starts, and where the last one ends."""
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether flash attention can be used at all, which takes bf16 on an NVIDIA GPU."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.version.hip is None


def flash_is_exact(q: Tensor, v: Tensor, options: Options) -> bool:
    """Tells whether the flash kernel supports all of a layer's options, and the size of its heads."""
    if options.dropout or options.softcap or options.sinks is not None:
        return False
    head_dim = q.shape[-1]
    return head_dim >= v.shape[-1] and head_dim % 8 == 0 and head_dim <= 256


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: Segments, options: Options) -> Any:
    if missing := q.shape[-1] - v.shape[-1]:  # latent attention has narrower values, and the kernel takes one size
        return flash_attention(q, k, F.pad(v, (0, missing)), layout, options)[..., :-missing]
    q = q.contiguous()  # the compiler expects a result with the strides of q, and FlashAttention 3 gives a dense one
    # The kernel's window counts the keys before and after the query's own, and -1 stands for all.
    window = (options.window - 1 if options.window else -1, 0)
    offsets, longest = layout.device_offsets, layout.longest
    if torch.are_deterministic_algorithms_enabled():
        from isotrain.modeling.options.flash import repeatable

        return repeatable(q, k, v, *offsets, *layout.offsets, options.scale, window[0], *longest)[0]
    return varlen_attn(q, k, v, *offsets, *longest, scale=options.scale, window_size=window, **GQA)


# One segment at a time. This runs on any device, and has soft caps, sinks and dropout.


def causal(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Attends within one segment, whose queries belong to the last of the keys. Shapes are [T, heads, D]."""
    if not _needs_mask(len(q), len(k), options):
        return attend_piece(q, k, v, options)
    # Recomputing the pieces of a long segment keeps its memory linear.
    recomputes = len(q) > _QUERY_BLOCK and torch.is_grad_enabled()
    outputs = []
    for queries, keys in pieces(range(len(q)), range(len(k)), options):
        arguments = (q[queries], k[keys], v[keys], options)
        if recomputes:
            outputs.append(checkpoint(attend_piece, *arguments, use_reentrant=False))
        else:
            outputs.append(attend_piece(*arguments))
    return torch.cat(outputs)


def _needs_mask(query_count: int, key_count: int, options: Options) -> bool:
    """Tells whether the mask must be written out, because SDPA's `is_causal` can't do the job."""
    is_windowed = options.window and options.window < key_count
    return bool(options.softcap or options.sinks is not None or is_windowed or query_count != key_count)


def pieces(queries: range, keys: range, options: Options) -> Iterator[tuple[slice, slice]]:
    """Cuts a segment's queries into pieces, and yields each with the keys that it can see."""
    piece_size = _QUERY_BLOCK if _needs_mask(len(queries), len(keys), options) else max(len(queries), 1)
    window = options.window or len(keys)
    shift = keys.stop - queries.stop  # from a query to its own key
    for start in range(queries.start, queries.stop, piece_size):
        stop = min(start + piece_size, queries.stop)
        first_key = max(keys.start, start + shift - window + 1)
        yield slice(start, stop), slice(first_key, stop + shift)


def attend_piece(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Does what `causal` does, in one call however long the piece is."""
    mask = None
    if _needs_mask(len(q), len(k), options):
        offset = len(k) - len(q)
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(offset)
        if options.window:
            mask = mask.triu(offset - options.window + 1)
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))
    return masked_attention(q, k, v, mask, options).squeeze(0).transpose(0, 1)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """Attends where the mask is true, or causally if there is none. Shapes are [B, heads, T, D]."""
    uses_sdpa = not options.softcap and options.sinks is None
    can_share_kv_heads = uses_sdpa and not q.is_cuda  # CUDA's memory-efficient kernel can't
    if q.shape[1] != k.shape[1] and not can_share_kv_heads:
        repeats = q.shape[1] // k.shape[1]
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if uses_sdpa:
        return F.scaled_dot_product_attention(
            q, k, v, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=can_share_kv_heads
        )

    # SDPA has neither soft caps nor sinks, so the scores are written out.
    assert mask is not None
    scale = options.scale or q.shape[-1] ** -0.5
    scores = (q @ k.mT).float() * scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~mask, -math.inf)
    if options.sinks is not None:
        sink_scores = options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(-1)
    weights = weights[..., : k.shape[2]].to(v.dtype)  # this drops the sinks' share
    return F.dropout(weights, options.dropout) @ v
