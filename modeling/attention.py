"""Registers the one attention function that packed models use, and calls torch's variable-length flash attention.

A segment attends causally to itself and to its parent, and to nothing else.
"""

import inspect
import itertools
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from isotrain.data.batch import Segment
from isotrain.modeling.edges.sdpa import Options, causal
from isotrain.parallel.world import upload

NAME = "isotrain"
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
    ]
)

# torch 2.11 groups heads without being asked to.
GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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
    q = query.squeeze(0).transpose(0, 1)
    k = key.squeeze(0).transpose(0, 1)
    v = value.squeeze(0).transpose(0, 1)
    options = Options(scale=scaling, dropout=dropout, window=sliding_window, softcap=softcap, sinks=s_aux)
    output = layout.attend(module, q, k, v, options)
    return output.unsqueeze(0), None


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
        self.query_lengths: list[int] = []
        self.key_lengths: list[int] = []
        key_segments = []
        for segment in segments:
            length = segment.stop - segment.start
            parent_length = 0
            if segment.parent is not None:
                # Causal masks align to the last key, so a parent's keys simply go before its child's own.
                parent = segments[segment.parent]
                parent_length = parent.stop - parent.start
                key_segments.append(parent)
            key_segments.append(segment)
            self.query_lengths.append(length)
            self.key_lengths.append(parent_length + length)

        self.offsets = (_offsets(self.query_lengths), _offsets(self.key_lengths))
        if flash:
            on_device = (upload(self.offsets[0], device), upload(self.offsets[1], device))
            self.bounds = Bounds(self.offsets, on_device, (max(self.query_lengths), max(self.key_lengths)))
        self.key_index: Tensor | None = None  # the token of each key, where a parent's keys are repeated
        if shared_prompts or self.key_lengths != self.query_lengths:
            key_tokens = [torch.arange(segment.start, segment.stop) for segment in key_segments]
            self.key_index = upload(torch.cat(key_tokens), device)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Attends within the segments, with the fastest kernel that supports the options."""
        if self.key_index is not None:
            k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        output: Tensor
        if self.flash and flash_is_exact(q, v, options):
            output = flash_attention(q, k, v, self.bounds, options)
        elif torch.compiler.is_compiling() and not options.dropout:
            from isotrain.modeling.options.compiler import segment_attention

            settings = (options.scale, options.window, options.softcap)
            output = segment_attention(q, k, v, options.sinks, *self.offsets, *settings)
        else:
            output = self._each_segment(q, k, v, options)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # so that no graph depends on the boundaries
    def _each_segment(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        queries = q.split(self.query_lengths)
        keys = k.split(self.key_lengths)
        values = v.split(self.key_lengths)
        outputs = []
        for query, key, value in zip(queries, keys, values, strict=True):
            if len(query) > 0:  # a pair whose answers share no prompt has an empty segment
                outputs.append(causal(query, key, value, options))
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat(outputs)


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
    return head_dim == v.shape[-1] and head_dim % 8 == 0 and head_dim <= 256


class Bounds(NamedTuple):
    """Says where the segments start. Each field is a pair, for the queries and for the keys."""

    on_host: tuple[Tensor, Tensor]
    on_device: tuple[Tensor, Tensor]
    longest: tuple[int, int]


def flash_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, options: Options) -> Any:
    q = q.contiguous()  # the compiler expects a result with the strides of q, and FlashAttention 3 gives a dense one
    # The kernel's window counts the keys before and after the query's own, and -1 stands for all.
    window = (options.window - 1 if options.window else -1, 0)
    if torch.are_deterministic_algorithms_enabled():
        from isotrain.modeling.options.flash import repeatable

        return repeatable(q, k, v, *bounds.on_device, *bounds.on_host, options.scale, window[0], *bounds.longest)[0]
    return varlen_attn(q, k, v, *bounds.on_device, *bounds.longest, scale=options.scale, window_size=window, **GQA)
