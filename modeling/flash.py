"""Chooses a flash attention kernel at start-up, by checking it against per-segment attention on this device."""

import importlib.util
import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl

from isotrain.configs.errors import reason
from isotrain.data.batch import Segment
from isotrain.modeling.attention import Segments
from isotrain.modeling.sdpa import Options
from isotrain.parallel.faults import is_machine_fault
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_TOLERANCE = 5e-2  # bf16 rounding gives about a tenth of this
_REPEATS = 2  # how often a deterministic kernel must give the same bits again


class AttentionShape(NamedTuple):
    """Describes one kind of attention layer that the model has."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float | None = None


def choose_flash_kernel(
    shapes: Sequence[AttentionShape], dtype: torch.dtype, has_dropout: bool, world: World
) -> str | None:
    """Activates the newest kernel that passes on every rank. If none does, returns the reason."""

    def find_fault() -> str | None:
        fault = None
        for shape in shapes:
            fault = _check_kernel(shape, dtype, world.device)
            if fault:
                break
        return world.first(fault)

    # Version 3 also takes over SDPA, and has no dropout.
    all_have_version_3 = all(world.gather(_has_version_3(world.device)))
    if has_dropout and current_flash_attention_impl() == "FA3":  # a teacher or a reference model has activated it
        restore_flash_attention_impl()
    if all_have_version_3 and shapes and not has_dropout:
        activation_fault = world.first(_activate_version_3())
        fault = activation_fault or find_fault()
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
    # It spans the window twice, and many of the kernel's tiles, whose order may differ from one run to the next.
    prompt = max(2 * (shape.window or 0), 1800) + 1
    ends = list(itertools.accumulate([0, prompt, 67, *range(1, 14)]))
    segments = [Segment(*bounds, 0 if bounds[0] == prompt else None) for bounds in itertools.pairwise(ends)]

    def random_tensor(heads: int) -> Tensor:
        return torch.randn(ends[-1], heads, shape.head_dim, generator=generator).to(device, dtype)

    q = random_tensor(shape.heads)
    if shape.scale:  # the scores get the usual spread, for which the tolerance holds
        q /= shape.scale * shape.head_dim**0.5
    k = random_tensor(shape.kv_heads)
    v = random_tensor(shape.kv_heads)
    output_gradient = random_tensor(shape.heads)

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
