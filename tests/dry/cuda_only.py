"""Stand-ins for the operations that only CUDA has, or that take other arguments there, with CUDA's checks.

They are given CPU tensors, or meta tensors when only counting.
"""

import itertools
import math

import torch

from dry import ledger

aten = torch.ops.aten
PROCESSORS = 132


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def mm_with_dtype(left, right, out_dtype, *, out=None):
    _require(left.dtype == right.dtype, f"mm needs one dtype, but got {left.dtype} and {right.dtype}")
    _require(out_dtype in (left.dtype, torch.float32), f"mm can't give {out_dtype} from {left.dtype}")
    return _deliver((left.float() @ right.float()).to(out_dtype), out)


def addmm_with_dtype(base, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    _require(base.dtype in (out_dtype, left.dtype), f"addmm can't add {base.dtype} to a matmul in {out_dtype}")
    result = alpha * mm_with_dtype(left, right, out_dtype)
    if beta:  # otherwise even NaN in the base is ignored
        result += beta * base
    return _deliver(result, out)


def _deliver(result, out):
    if out is None:
        return result
    _require(out.dtype == result.dtype, f"out has dtype {out.dtype}, but out_dtype is {result.dtype}")
    return out.resize_(result.shape).copy_(result)


def grouped_mm(left, right, *args):
    if left.dtype != torch.bfloat16:  # CUDA then loops over the groups on the host
        ledger.note(ledger.HOST_WAIT, f"a grouped matmul in {left.dtype}")
    return aten._grouped_mm(left, right, *args)


def foreach_copy(targets, sources, non_blocking=False):
    """CUDA's copies through fp32, so that every NaN of bf16 comes out as the same one."""
    aten._foreach_copy_(targets, sources)
    for target in targets:
        if target.dtype == torch.bfloat16:
            target.masked_fill_(target.isnan(), torch.nan)


def histc(values, *args):
    """CUDA's also takes integers."""
    return aten.histc(values.float(), *args).to(values.dtype)


def rms_norm(x, shape, weight, eps):
    _require(weight is None or weight.dtype == x.dtype, "the fused RMSNorm needs its weight in the input's dtype")
    dims = list(range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    inverse_rms = (x.float().square().mean(dims, keepdim=True) + eps).rsqrt()
    output = x.float() * inverse_rms
    if weight is not None:
        output *= weight
    return output.to(x.dtype).contiguous(), inverse_rms.contiguous()


def rms_norm_backward(gradient, x, shape, inverse_rms, weight, needed):
    dims = list(range(-len(shape), 0))
    normed = x.float() * inverse_rms
    to_normed = gradient.float() if weight is None else gradient.float() * weight
    to_x = (to_normed - normed * (to_normed * normed).mean(dims, keepdim=True)) * inverse_rms
    to_weight = (gradient * normed).sum_to_size(shape).to(x.dtype)
    return to_x.to(x.dtype).contiguous(), to_weight if needed[1] else None


def flash_forward(q, k, v, q_starts, k_starts, longest_q, longest_k, dropout, is_causal, debug, **options):
    _check_flash(q, k, v, q_starts, k_starts, longest_q, longest_k)
    _require(not dropout and not debug, "the stand-in for flash attention has no dropout")
    # The compiler is told that the result has the strides of q, and FlashAttention 3 makes it contiguous.
    _require(torch.empty_like(q).is_contiguous(), "compiled flash attention needs queries in the order of their tokens")
    output = q.new_zeros(q.shape)
    for queries, keys in _segments(q_starts, k_starts):
        weights = _attention_weights(q[queries], k[keys], is_causal, **options)
        output[queries] = torch.einsum("hqk,khd->qhd", weights, _for_each_head(v[keys], q))
    logsumexp = q.new_zeros(q.shape[1], len(q), dtype=torch.float32)  # the backward pass below does without it
    random_state, unused = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    return output, logsumexp, random_state, unused, q.new_empty(0)


def flash_backward(
    gradient, q, k, v, output, logsumexp, q_starts, k_starts, longest_q, longest_k, dropout, is_causal, *_, **options
):
    _check_flash(q, k, v, q_starts, k_starts, longest_q, longest_k)
    _require(gradient.dtype == output.dtype == q.dtype, "flash attention needs its gradient in the query's dtype")
    _require(logsumexp.shape == (q.shape[1], len(q)) and logsumexp.is_contiguous(), "the logsumexp is of other queries")
    if torch.are_deterministic_algorithms_enabled():
        _note_imbalance(_segments(q_starts, k_starts), heads=q.shape[1])
    to_q, to_k, to_v = (torch.zeros_like(x) for x in (q, k, v))
    scale = options.get("scale") or q.shape[-1] ** -0.5
    for queries, keys in _segments(q_starts, k_starts):
        weights = _attention_weights(q[queries], k[keys], is_causal, **options)
        to_output = gradient[queries].float()
        to_weights = torch.einsum("qhd,khd->hqk", to_output, _for_each_head(v[keys], q))
        to_scores = scale * weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True))
        to_q[queries] = torch.einsum("hqk,khd->qhd", to_scores, _for_each_head(k[keys], q))
        to_k[keys] = _for_each_kv_head(torch.einsum("hqk,qhd->khd", to_scores, q[queries].float()), k)
        to_v[keys] = _for_each_kv_head(torch.einsum("hqk,qhd->khd", weights, to_output), v)
    return to_q, to_k, to_v


def _note_imbalance(segments, heads):
    """FlashAttention 2's deterministic backward pass gives each segment and head the same number of processors."""
    lengths = [(queries.stop - queries.start, keys.stop - keys.start) for queries, keys in segments]
    pairs = [queries * (keys - queries / 2) for queries, keys in lengths]
    if pairs:
        busiest = max(pairs) / math.ceil(PROCESSORS / (len(pairs) * heads))
        if busiest > 2 * sum(pairs) * heads / PROCESSORS + 1e6:
            ledger.note(ledger.SLOW_KERNEL, "a deterministic backward pass that waits for its longest segment")


def _check_flash(q, k, v, q_starts, k_starts, longest_q, longest_k):
    is_half = q.dtype in (torch.bfloat16, torch.float16)
    _require(is_half and q.dtype == k.dtype == v.dtype, "flash attention needs one dtype, bf16 or fp16")
    _require(all(x.stride(-1) == 1 for x in (q, k, v)), "flash attention needs a contiguous last dimension")
    _require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "flash attention needs a head size of 8, 16, ... 256")
    _require(k.shape == v.shape and q.shape[1] % k.shape[1] == 0, "flash attention needs heads that share evenly")
    for x, starts, longest in ((q, q_starts, longest_q), (k, k_starts, longest_k)):
        _require(starts.dtype == torch.int32 and starts.is_contiguous(), "flash attention needs dense int32 offsets")
        if not starts.is_meta:  # the real kernel would give wrong numbers in silence
            _require(starts[0] == 0 and starts[-1] == len(x), "flash attention's offsets must cover every token")
            _require(starts.diff().max() <= longest, "a segment is longer than flash attention was told")


def _segments(q_starts, k_starts):
    """The queries and the keys of each segment, as slices. There are none to compute when only counting."""
    if q_starts.is_meta:
        return []
    queries = itertools.starmap(slice, itertools.pairwise(q_starts.tolist()))
    keys = itertools.starmap(slice, itertools.pairwise(k_starts.tolist()))
    return zip(queries, keys, strict=True)


def _attention_weights(q, k, is_causal, scale=None, window_size_left=None, window_size_right=None, num_splits=None):
    """The softmax [heads, queries, keys] of one segment. Masks align to the last key, as FlashAttention's do."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q.float(), _for_each_head(k, q)) * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        window_size_right = 0
    if window_size_right not in (None, -1):
        scores = scores.masked_fill(-behind > window_size_right, -torch.inf)
    if window_size_left not in (None, -1):
        scores = scores.masked_fill(behind > window_size_left, -torch.inf)
    return scores.softmax(-1)


def _for_each_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _for_each_kv_head(gradient, x):
    return gradient.unflatten(1, (x.shape[1], -1)).sum(2)


STAND_INS = {
    aten.mm.dtype: mm_with_dtype,
    aten.mm.dtype_out: mm_with_dtype,
    aten.addmm.dtype: addmm_with_dtype,
    aten.addmm.dtype_out: addmm_with_dtype,
    aten._grouped_mm.default: grouped_mm,
    aten._foreach_copy_.default: foreach_copy,
    aten.histc.default: histc,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten.record_stream.default: lambda tensor, stream: None,
}
