"""Flash attention on a GPU: choosing and checking the kernel, and a backward pass for deterministic runs."""

import importlib.util
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from isotrain.common.errors import reason
from isotrain.data.batch import Segment
from isotrain.modeling.attention import GQA, Options, Segments, flash_is_exact
from isotrain.modeling.model import Model
from isotrain.parallel.edges.process import is_machine_fault
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_TOLERANCE = 5e-2  # bf16 rounding gives about a tenth of this
_LEAST_PROMPT = 1800  # in the check: it spans many of the kernel's tiles, whose order may differ between runs
_REPEATS = 2  # how often a deterministic kernel must give the same bits again
_PAIRS_IN_A_CALL = 500_000  # what a processor scores, in pairs of a query and a key, in the time that more calls cost


class AttentionShape(NamedTuple):
    """Describes one kind of attention layer that the model has."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float | None = None


def flash_works(model: Model, calls: Sequence[tuple[Tensor, Tensor, Options]], max_seq_len: int) -> bool:
    """Checks the kernel on the shapes of the queries and values, and the options, that the layers have passed."""
    shapes = []
    for q, v, options in calls:
        # A window that no sequence fills would only make the check longer.
        window = None if (options.window or 0) >= max_seq_len else options.window
        shape = AttentionShape(q.shape[1], v.shape[1], q.shape[2], window, options.scale)
        if flash_is_exact(q, v, options) and shape not in shapes:
            shapes.append(shape)
    text_config = model.lm.config.get_text_config()
    has_dropout = any(getattr(text_config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    fault = choose_flash_kernel(shapes, model.dtype, has_dropout, model.world)
    if fault:
        log.warning(f"Flash attention is not used, which is slower: {fault}.")
    return not fault


def choose_flash_kernel(
    shapes: Sequence[AttentionShape], dtype: torch.dtype, has_dropout: bool, world: World
) -> str | None:
    """Activates the newest kernel that passes on every rank. If none does, returns the reason."""

    def find_fault() -> str | None:
        faults = (_check_kernel(shape, dtype, world.device) for shape in shapes)
        return world.first(next(filter(None, faults), None))

    # Version 3 also takes over SDPA, and has no dropout.
    all_have_version_3 = all(world.gather(_has_version_3(world.device)))
    if has_dropout and current_flash_attention_impl() == "FA3":  # a teacher or a reference model has activated it
        restore_flash_attention_impl()
    if all_have_version_3 and shapes and not has_dropout:
        fault = world.first(_activate_version_3()) or find_fault()
        if not fault:
            log.info("Using FlashAttention 3.")
            return None
        restore_flash_attention_impl()
        log.warning(f"FlashAttention 3 is installed but not used: {fault}.")
    return find_fault()


def _has_version_3(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and importlib.util.find_spec("flash_attn_interface") is not None


def _activate_version_3() -> str | None:
    """Activates FlashAttention 3, or returns why it can't."""
    try:
        activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError) as error:
        return f"it doesn't load ({reason(error)})"
    return None


def _check_kernel(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> str | None:
    """Returns what is wrong with the active kernel's output or gradients on random inputs, or None if nothing is."""
    generator = torch.Generator().manual_seed(0)
    # A prompt, its child, and short documents, beside which the prompt gets a deterministic backward call of its own.
    prompt = max(2 * (shape.window or 0), _LEAST_PROMPT) + 1  # it spans the window twice
    ends = list(itertools.accumulate([0, prompt, 67, *range(1, 14)]))
    segments = [Segment(*bounds, 0 if bounds[0] == prompt else None) for bounds in itertools.pairwise(ends)]
    sizes = [(ends[-1], heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)]
    q, k, v, output_gradient = (torch.randn(size, generator=generator).to(device, dtype) for size in sizes)
    if shape.scale:  # the scores get the usual spread, for which the tolerance holds
        q /= shape.scale * shape.head_dim**0.5

    @torch.enable_grad()
    def output_and_gradients(flash: bool, dtype: torch.dtype = dtype) -> list[Tensor]:
        query, key, value = (tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v))
        layout = Segments(segments, device, flash)
        output = layout.attend(nn.Module(), query, key, value, Options(shape.scale, window=shape.window))
        return [output.detach(), *torch.autograd.grad(output, [query, key, value], output_gradient.to(dtype))]

    # In bf16, SDPA may run the very kernel that is being checked. No flash kernel takes fp32.
    references = output_and_gradients(flash=False, dtype=torch.float32)
    try:
        results = output_and_gradients(flash=True)
        for result, reference in zip(results, references, strict=True):
            for tokens in (slice(prompt), slice(prompt, None)):  # or the short documents' large values would hide it
                difference = (result - reference)[tokens].norm()
                is_close = difference <= _TOLERANCE * reference[tokens].norm()  # false for NaN too
                if not is_close:
                    return "it gives other results than per-segment attention"
        if torch.are_deterministic_algorithms_enabled():
            for _ in range(_REPEATS):
                if not all(map(torch.equal, output_and_gradients(flash=True), results)):
                    return "its backward pass doesn't repeat bit for bit, as a deterministic run needs"
    except (RuntimeError, TypeError, ValueError) as error:
        if is_machine_fault(error):
            raise
        return f"it fails on this device ({reason(error)})"
    return None


# FlashAttention 2's deterministic backward pass gives every segment the same share of the GPU, so a call takes as long
# as if each were its longest. `repeatable` makes separate calls for long segments and short ones.


def _attend(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    query_offsets, key_offsets, _, _, scale, keys_before, longest_query, longest_key = arguments
    settings = {"scale": scale, "window_size": (keys_before, 0), "return_aux": AuxRequest(lse=True)}
    return varlen_attn(q, k, v, query_offsets, key_offsets, longest_query, longest_key, **settings, **GQA)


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
repeatable = torch.library.custom_op("isotrain::flash_forward", _attend, mutates_args=(), schema=_SCHEMA)
_backward = torch.library.custom_op(
    "isotrain::flash_backward", _attend_backward, mutates_args=(), schema=_BACKWARD_SCHEMA
)
repeatable.register_fake(_attend)
repeatable.register_autograd(_differentiate, setup_context=_setup_context)
_backward.register_fake(lambda *arguments: [tensor.new_empty(tensor.shape) for tensor in arguments[3:6]])
