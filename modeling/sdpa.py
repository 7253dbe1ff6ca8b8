"""Attention one segment at a time, on torch's SDPA. It runs on any device, and has soft caps, sinks and dropout."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERY_BLOCK = 512  # where a mask or the scores must be written out, this many queries at a time


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  # each query sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] logits that take part in the softmax and have no value


def causal(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Attends within one segment, whose queries belong to the last of the keys. Shapes are [T, heads, D]."""
    if not _needs_mask(len(q), len(k), options):
        return _attend_piece(q, k, v, options)
    # Recomputing the pieces of a long segment keeps its memory linear.
    recomputes = len(q) > _QUERY_BLOCK and torch.is_grad_enabled()
    outputs = []
    for queries, keys in _pieces(range(len(q)), range(len(k)), options):
        arguments = (q[queries], k[keys], v[keys], options)
        if recomputes:
            outputs.append(checkpoint(_attend_piece, *arguments, use_reentrant=False))
        else:
            outputs.append(_attend_piece(*arguments))
    return torch.cat(outputs)


def _needs_mask(queries: int, keys: int, options: Options) -> bool:
    is_square = queries == keys <= (options.window or keys)
    return not is_square or bool(options.softcap) or options.sinks is not None


def _pieces(queries: range, keys: range, options: Options) -> Iterator[tuple[slice, slice]]:
    """Cuts a segment's queries into pieces, and gives each with the keys that it can see."""
    size = _QUERY_BLOCK if _needs_mask(len(queries), len(keys), options) else max(len(queries), 1)
    shift = keys.stop - queries.stop  # from a query to its own key
    for start in queries[::size]:
        stop = min(start + size, queries.stop)
        first_key = max(keys.start, start + shift - (options.window or len(keys)) + 1)
        yield slice(start, stop), slice(first_key, stop + shift)


def _attend_piece(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    mask = None
    if _needs_mask(len(q), len(k), options):
        offset = len(k) - len(q)
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(offset)
        if options.window:
            mask = mask.triu(offset - options.window + 1)
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    return masked_attention(q, k, v, mask, options).squeeze(0).transpose(0, 1)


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


@torch.library.custom_op("isotrain::segment_attention", mutates_args=())
def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Attends within all segments as one operator, so that a compiled graph never sees their boundaries.

    The offsets are on the host. There is no dropout, since the backward pass computes each piece again.
    """
    options = Options(scale, 0.0, window, softcap, sinks)
    output = _empty_output(q, k, v)
    for queries, keys in _all_pieces(query_offsets, key_offsets, options):
        output[queries] = _attend_piece(q[queries], k[keys], v[keys], options)
    return output


@torch.library.custom_op("isotrain::segment_attention_backward", mutates_args=())
def _segment_attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return _attend_piece(q, k, v, Options(scale, 0.0, window, softcap, sinks))

    inputs = [x for x in (q, k, v, sinks) if x is not None]
    totals = _zero_gradients(gradient, q, k, v, sinks)
    for queries, keys in _all_pieces(query_offsets, key_offsets, Options(scale, 0.0, window, softcap, sinks)):
        places = [queries, keys, keys, slice(None)][: len(inputs)]
        pull_back = torch.func.vjp(attend, *(x[place] for x, place in zip(inputs, places, strict=True)))[1]
        for total, place, part in zip(totals, places, pull_back(gradient[queries]), strict=True):
            total[place].add_(part)
    return totals


def _all_pieces(query_offsets: Tensor, key_offsets: Tensor, options: Options) -> Iterator[tuple[slice, slice]]:
    query_bounds, key_bounds = itertools.pairwise(query_offsets.tolist()), itertools.pairwise(key_offsets.tolist())
    for queries, keys in zip(query_bounds, key_bounds, strict=True):
        yield from _pieces(range(*queries), range(*keys), options)


def _empty_output(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1], v.shape[2])


def _zero_gradients(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_zeros(x.shape) for x in (q, k, v, sinks) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _segment_attention_backward(gradient, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


segment_attention.register_fake(_empty_output)
segment_attention.register_autograd(_backward, setup_context=_remember)
_segment_attention_backward.register_fake(_zero_gradients)
