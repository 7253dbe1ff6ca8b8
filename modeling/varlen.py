"""Calls torch's variable-length flash attention. In deterministic mode, long segments get backward calls of their own.

FlashAttention 2's deterministic backward pass gives every segment the same share of the GPU, so a call takes as long as
if each were its longest.
"""

import inspect
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from isotrain.modeling.sdpa import Options

# torch 2.11 groups heads without being asked to.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_PAIRS_IN_A_CALL = 500_000  # what a processor scores, in pairs of a query and a key, in the time that more calls cost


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
