"""Recomputes a block's activations in the backward pass: all of them, or all but the results of costly operations."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from isotrain.common.errors import UserError
from isotrain.parallel.options.experts import find_experts

T = TypeVar("T")
_Options = dict[str, Any]

_ATTENTION = ("::_scaled_dot_product", "::_varlen_attn", "isotrain::flash_forward", "isotrain::segment_attention")
_COSTLY = ("::mm", "::addmm", "::_grouped_mm", "isotrain::linear", "isotrain::exchange_rows", *_ATTENTION)


def with_recomputation(block: nn.Module, is_selective: bool, ep_size: int, is_compiled: bool) -> Callable[..., Any]:
    """Returns the block's forward pass. A result that the block goes on to change in place can't be kept."""
    kept = set(_COSTLY if is_selective else ())
    if any(parameter.ndim > 1 and name.endswith("bias") for name, parameter in block.named_parameters()):
        kept.discard("::_grouped_mm")  # experts add their biases to it
    if any(hasattr(module, "parameter_name") for module in block.modules()):
        kept.discard("::mm")  # as does peft's adapter on a bare parameter
    if ep_size > 1 and find_experts(block):
        kept.add("isotrain::plan_exchange")  # so the backward pass never waits for the sizes of its exchanges
    if not kept or is_compiled:  # code that is compiled already would overwrite what is kept, unnoticed
        return functools.partial(_recomputed, block.forward, {}, {})
    # What is kept must fit the routers' choices, which compiled code may round otherwise when it recomputes them.
    # Eager code repeats itself, and can't keep them: routers scale their scores in place.
    policy = functools.partial(_keep, kept | {"::topk"})
    if_compiled = {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}
    if_eager = {"context_fn": functools.partial(_eager_contexts, kept)}
    return functools.partial(_recomputed, block.forward, if_eager, if_compiled)


def _eager_contexts(kept: set[str]) -> Any:
    """Also keeps the view that gives a matmul's result its shape, which takes no memory.

    torch doesn't see a change through that view in the result itself, and would recompute from the changed values.
    """
    follows_kept = False

    def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        nonlocal follows_kept
        choice = _keep(kept | {"::_unsafe_view"} if follows_kept else kept, context, operation)
        follows_kept = choice == CheckpointPolicy.MUST_SAVE and operation.name() == "aten::mm"
        return choice

    return create_selective_checkpoint_contexts(policy)


def _recomputed(
    forward: Callable[..., T], if_eager: _Options, if_compiled: _Options, /, *args: Any, **kwargs: Any
) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options = if_compiled if torch.compiler.is_compiling() else if_eager
    result: T = checkpoint(_explained, forward, *args, use_reentrant=False, **options, **kwargs)
    return result


def _explained(forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        if "has been mutated" not in str(error):
            raise
        raise UserError(
            "train.gradient_checkpointing.selective can't keep a matmul's result that this model changes in place."
        ) from None


def _keep(kept: set[str], context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_costly = any(name in operation.name() for name in kept)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
