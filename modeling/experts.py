"""The balancing loss of mixture-of-experts models."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from isotrain.modeling.hf_config import HFConfig
from isotrain.parallel.sequence import sum_parts


class Balance(NamedTuple):
    losses: Tensor  # [rows], before the coefficient; equal to the experts per token when the load is even
    load: Tensor  # [layers, experts] how many real tokens chose each


def balance_coefficient(hf_config: HFConfig) -> float | None:
    """None for a model that has no such loss."""
    text = hf_config.get_text_config()
    is_routed = hasattr(text, "output_router_logits") and getattr(text, "num_experts_per_tok", None)
    coefficient: float | None = getattr(text, "router_aux_loss_coef", None) if is_routed else None
    return coefficient


def collected_router_logits() -> list[Tensor]:
    """Gives the list that the model's running forward pass adds its router logits to. It is private to transformers."""
    router_logits: list[Tensor] = (_active_collector.get() or {}).get("router_logits", [])
    return router_logits


def run_collecting_router_logits(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a compiled block with an empty list for its router logits, and adds them to the model's afterwards.

    The model's list sits in a context variable, which would break the graph, and it grows with each layer, which
    would give each layer a graph of its own.
    """
    of_model = collected_router_logits()
    of_block: list[Tensor] = []
    _active_collector.compiling, _active_collector.global_var = True, {"router_logits": of_block}
    try:
        return compiled(*args, **kwargs)
    finally:
        _active_collector.compiling, _active_collector.global_var = False, None
        of_model += of_block


def balance(
    router_logits: Sequence[Tensor], rows: Tensor, count: int, top_k: int, group: dist.ProcessGroup | None
) -> Balance:
    """The Switch Transformer loss as transformers computes it, but for each of `count` rows.

    A row is the same on any layout, where a micro-batch is not. `rows` [T] gives each token's; padding has -1.
    """
    member = (rows == torch.arange(count, device=rows.device)[:, None]).float()  # [rows, T]
    probabilities, choices = [], []
    for logits in router_logits:
        routing = logits.flatten(0, -2).float().softmax(-1)  # [T, experts]
        chosen = torch.zeros_like(routing).scatter_(1, routing.topk(top_k).indices, 1.0)
        probabilities.append(member @ routing)
        choices.append(member @ chosen)
    probability, choice = sum_parts(torch.stack(probabilities), group), sum_parts(torch.stack(choices), group)
    # Each is [layers, rows, experts]. Normalised over experts, they give a row's mean over its layers and tokens.
    mean_probability, share = (F.normalize(x.sum(0), p=1, dim=-1) for x in (probability, choice))
    return Balance((mean_probability * share).sum(-1) * share.shape[-1] * top_k, choice.sum(1))
