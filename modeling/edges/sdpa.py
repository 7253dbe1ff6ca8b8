"""Attends one segment at a time, with torch's SDPA. It runs on any device, and has soft caps, sinks and dropout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERY_BLOCK = 512  # where a mask or the scores must be written out, this many queries at a time


@dataclass(frozen=True)
class Options:
    """Holds what a layer asks of its attention, besides the queries, keys and values."""

    scale: float | None = None  # None stands for one over the square root of D
    dropout: float = 0.0
    window: int | None = None  # each query sees this many keys, its own included
    softcap: float | None = None  # tanh keeps the scores within plus and minus this
    sinks: Tensor | None = None  # [heads] logits that take part in the softmax and have no value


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
    if options.softcap or options.sinks is not None:
        return True
    if options.window and options.window < key_count:
        return True
    return query_count != key_count


def pieces(queries: range, keys: range, options: Options) -> Iterator[tuple[slice, slice]]:
    """Cuts a segment's queries into pieces, and yields each with the keys that it can see."""
    piece_size = _QUERY_BLOCK
    if not _needs_mask(len(queries), len(keys), options):
        piece_size = max(len(queries), 1)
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
    q = q.transpose(0, 1).unsqueeze(0)
    k = k.transpose(0, 1).unsqueeze(0)
    v = v.transpose(0, 1).unsqueeze(0)
    output = masked_attention(q, k, v, mask, options)
    return output.squeeze(0).transpose(0, 1)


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
