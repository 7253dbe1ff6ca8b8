"""Recomputation and compilation. Both replace a block's `forward` in place, so that no wrapper gets into a name."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from isotrain.configs.schema import TrainConfig
from isotrain.modeling.linear import use_onednn
from isotrain.modeling.model import Model

T = TypeVar("T")

_COSTLY = ("::mm", "::addmm", "isotrain::linear", "::_scaled_dot_product", "::_varlen_attn")


def transform_blocks(model: Model, config: TrainConfig) -> None:
    """After the probe, whose few short passes aren't worth compiling."""
    if config.torch_compile.enable:
        model.score = torch.compile(model.score, dynamic=True)
    for block in model.blocks:
        if model.device.type == "cpu" and model.dtype == torch.float32:
            use_onednn(block)
        if config.torch_compile.enable:
            # Blocks of one class share their compiled code. Attention stays outside it, and the length is symbolic.
            block.forward = torch.compile(block.forward, dynamic=True)
        if config.gradient_checkpointing.enable:
            # transformers adds experts' biases to their products in place, and what changes can't be kept.
            has_expert_bias = any(x.ndim > 1 and name.endswith("bias") for name, x in block.named_parameters())
            kept = (*_COSTLY, *(() if has_expert_bias else ["::_grouped_mm"]))
            block.forward = functools.partial(
                _recomputed, block.forward, kept if config.gradient_checkpointing.selective else ()
            )


def _recomputed(forward: Callable[..., T], kept: tuple[str, ...], /, *args: Any, **kwargs: Any) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    policy = functools.partial(_keep, kept)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy) if kept else noop_context_fn
    result: T = checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)
    return result


def _keep(kept: tuple[str, ...], context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_costly = any(name in operation.name() for name in kept)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
