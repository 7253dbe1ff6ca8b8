"""Computes the load-balancing loss of mixture-of-experts models, and lets their blocks compile."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations import moe
from transformers.utils.output_capturing import _active_collector

from isotrain.modeling.hf_config import HFConfig
from isotrain.parallel.sequence import sum_parts


def balance_coefficient(hf_config: HFConfig) -> float | None:
    """Returns the weight of the balancing loss, or None for a model that has no such loss."""
    text_config = hf_config.get_text_config()
    has_router = hasattr(text_config, "output_router_logits") and getattr(text_config, "num_experts_per_tok", None)
    if not has_router:
        return None
    coefficient: float | None = getattr(text_config, "router_aux_loss_coef", None)
    return coefficient


def collected_router_logits() -> list[Tensor]:
    """Returns the list that the running forward pass adds its router logits to. It is private to transformers."""
    collected = _active_collector.get() or {}
    router_logits: list[Tensor] = collected.get("router_logits", [])
    return router_logits


def run_collecting_router_logits(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a compiled block with an empty list for its router logits, and adds them to the model's afterwards.

    The model's list sits in a context variable, which would break the graph, and it grows with each layer, which
    would give each layer a graph of its own.
    """
    model_logits = collected_router_logits()
    block_logits: list[Tensor] = []
    _active_collector.compiling = True
    _active_collector.global_var = {"router_logits": block_logits}
    try:
        return compiled(*args, **kwargs)
    finally:
        _active_collector.compiling = False
        _active_collector.global_var = None
        model_logits.extend(block_logits)


@functools.cache
def make_grouped_mm_traceable() -> None:
    """Hides the backward pass of fp32 experts from the compiler, as transformers 5.17 fails to. It is private there."""
    if hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        return

    @torch.library.custom_op("isotrain::grouped_mm_backward", mutates_args=())
    def gradients(rows: Tensor, weights: Tensor, offsets: Tensor, gradient: Tensor) -> list[Tensor]:
        context = SimpleNamespace(saved_tensors=(rows, weights), offs=offsets)
        return list(moe._grouped_mm_fallback_backward(context, gradient)[:2])

    gradients.register_fake(lambda rows, weights, *_: [torch.empty_like(rows), torch.empty_like(weights)])
    torch.library.register_autograd(
        "transformers::grouped_mm_fallback",
        lambda context, gradient: (*gradients(*context.saved_tensors, context.offs, gradient), None),
        setup_context=moe._grouped_mm_fallback_setup_context,
    )


def balance(
    router_logits: Sequence[Tensor], rows: Tensor, count: int, top_k: int, group: dist.ProcessGroup | None
) -> Tensor:
    """Computes the Switch Transformer loss as transformers does, but for each of `count` packed rows.

    A packed row is the same on any layout, where a micro-batch is not. `rows` [T] gives the packed row of each token,
    and -1 for padding. `group` holds the ranks of sequence parallelism. An even load gives a loss of `top_k`.
    """
    # A matmul with this sums over the tokens of each packed row.
    membership = (rows == torch.arange(count, device=rows.device)[:, None]).float()  # [packed rows, T]
    layer_probabilities = []
    layer_choices = []
    for logits in router_logits:
        probabilities = logits.flatten(0, -2).float().softmax(-1)  # [T, experts]
        is_chosen = torch.zeros_like(probabilities)
        is_chosen.scatter_(1, probabilities.topk(top_k).indices, 1.0)
        layer_probabilities.append(membership @ probabilities)
        layer_choices.append(membership @ is_chosen)
    probability_sums = sum_parts(torch.stack(layer_probabilities), group)  # [layers, packed rows, experts]
    choice_counts = sum_parts(torch.stack(layer_choices), group)  # the same shape

    # Normalised over the experts, the sums give a packed row's mean over its layers and tokens.
    mean_probability = F.normalize(probability_sums.sum(0), p=1, dim=-1)
    choice_share = F.normalize(choice_counts.sum(0), p=1, dim=-1)
    experts = choice_share.shape[-1]
    return (mean_probability * choice_share).sum(-1) * experts * top_k
