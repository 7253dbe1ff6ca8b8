"""Registers the one attention function that packed models use, and calls torch's variable-length flash attention.

A segment attends causally to itself and to its parent, and to nothing else.

FlashAttention 2's deterministic backward pass gives every segment the same share of the GPU, so a call takes as long as
if each were its longest.
"""

import inspect
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import current_flash_attention_impl
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers import AttentionInterface

from isotrain.data.batch import Segment
from isotrain.modeling.edges.sdpa import Options, causal, segment_attention
from isotrain.parallel.collectives import gather_tokens, scatter_tokens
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
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_PAIRS_IN_A_CALL = 500_000  # what a processor scores, in pairs of a query and a key, in the time that more calls cost


class Unsupported(Exception):
    """The model's attention has a feature that this function lacks."""


class Layout(Protocol):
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
    layout: Layout | None = None,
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
        self,
        segments: list[Segment],
        device: torch.device,
        flash: bool,
        group: dist.ProcessGroup | None = None,
        shared_prompts: bool = False,
    ) -> None:
        self.flash = flash
        self.group = group  # the ranks of sequence parallelism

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
        """Attends within the segments. With sequence parallelism, each rank does so for its share of the heads."""
        if self.group is None:
            return self._attend(q, k, v, options)
        ranks = self.group.size()
        # KV heads are repeated until they divide between the ranks.
        repeats = 1
        while (k.shape[1] * repeats) % ranks != 0:
            repeats += 1
        if repeats > 1:
            k = k.repeat_interleave(repeats, 1)
            v = v.repeat_interleave(repeats, 1)
        if options.sinks is not None:
            own_sinks = options.sinks.chunk(ranks)[self.group.rank()]
            options = replace(options, sinks=own_sinks)
        q, k, v = gather_tokens(q, self.group), gather_tokens(k, self.group), gather_tokens(v, self.group)
        output = self._attend(q, k, v, options)
        return scatter_tokens(output, self.group)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        """Attends over all of the batch's tokens, with the fastest kernel that supports the options."""
        if self.key_index is not None:
            k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        output: Tensor
        if self.flash and flash_is_exact(q, v, options):
            output = flash_attention(q, k, v, self.bounds, options)
        elif torch.compiler.is_compiling() and not options.dropout:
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
        return _forward(q, k, v, *bounds.on_device, *bounds.on_host, options.scale, window[0], *bounds.longest)[0]
    return varlen_attn(q, k, v, *bounds.on_device, *bounds.longest, scale=options.scale, window_size=window, **_GQA)


def _attend(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    query_offsets, key_offsets, _, _, scale, keys_before, longest_query, longest_key = arguments
    settings = {"scale": scale, "window_size": (keys_before, 0), "return_aux": AuxRequest(lse=True)}
    return varlen_attn(q, k, v, query_offsets, key_offsets, longest_query, longest_key, **settings, **_GQA)


def _attend_backward(gradient: Tensor, output: Tensor, logsumexp: Tensor, *arguments: Any) -> list[Tensor]:
    """Makes a call for each run of long segments and of short ones, to an operator that is private to torch."""
    q, k, v, query_offsets, key_offsets, *on_host, scale, keys_before = arguments
    query_starts, key_starts = (offsets.tolist() for offsets in on_host)
    query_lengths, key_lengths = np.diff(query_starts), np.diff(key_starts)
    keys_seen = key_lengths - query_lengths / 2  # by the average query
    if keys_before >= 0:
        keys_seen = np.minimum(keys_seen, keys_before + 1)
    parts = []
    for first, stop in _runs(query_lengths * keys_seen, q):
        queries, keys = slice(query_starts[first], query_starts[stop]), slice(key_starts[first], key_starts[stop])
        tensors = (gradient[queries], q[queries], k[keys], v[keys], output[queries], logsumexp[:, queries].contiguous())
        starts = (query_offsets[first : stop + 1] - queries.start, key_offsets[first : stop + 1] - keys.start)
        longest = (int(query_lengths[first:stop].max()), int(key_lengths[first:stop].max()))
        settings = (keys_before < 0, q.new_zeros(2, dtype=torch.uint64), scale, [keys_before, 0])
        parts.append(torch.ops.torch_attn._varlen_attn_backward(*tensors, *starts, *longest, *settings))
    return [torch.cat(pieces) if len(parts) > 1 else pieces[0].contiguous() for pieces in zip(*parts, strict=True)]


def _runs(pairs: Any, q: Tensor) -> list[tuple[int, int]]:
    """Cuts the segments, given their work, around those that would outlast an even share of it by half."""
    if not q.is_cuda or current_flash_attention_impl() is not None:  # later versions share the work out evenly
        return [(0, len(pairs))]
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count / q.shape[1]  # for each head
    is_long = pairs / math.ceil(processors / len(pairs)) > 1.5 * pairs.sum() / processors + _PAIRS_IN_A_CALL
    is_long[:-1] |= is_long[1:] & (pairs[:-1] == 0)  # a call must have tokens, so an empty prompt joins its child
    cuts = np.flatnonzero(np.diff(is_long)) + 1
    return list(itertools.pairwise([0, *cuts.tolist(), len(pairs)]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, keys_before, _, _ = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.settings = (scale, keys_before)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 8


# Each pass is one operator, so that a compiled graph never sees the runs.
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor q_at, Tensor k_at, Tensor q_on_host, Tensor k_on_host, float? scale"
_SCHEMA = f"({_ARGUMENTS}, int keys_before, SymInt longest_query, SymInt longest_key) -> (Tensor, Tensor)"
_BACKWARD_SCHEMA = f"(Tensor gradient, Tensor output, Tensor logsumexp, {_ARGUMENTS}, int keys_before) -> Tensor[]"
_forward = torch.library.custom_op("isotrain::flash_forward", _attend, mutates_args=(), schema=_SCHEMA)
_backward = torch.library.custom_op(
    "isotrain::flash_backward", _attend_backward, mutates_args=(), schema=_BACKWARD_SCHEMA
)
_forward.register_fake(_attend)
_forward.register_autograd(_differentiate, setup_context=_setup_context)
_backward.register_fake(lambda *arguments: [tensor.new_empty(tensor.shape) for tensor in arguments[3:6]])
