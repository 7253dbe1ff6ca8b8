"""Logs the load of a mixture's experts, and evens it out through the routers' biases, as DeepSeek-V3 does."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.metrics import Metric

log = logging.getLogger(__name__)

_LOAD = "_routed_tokens"  # [layers, experts]


def measure_expert_load(model: Model) -> dict[str, Metric]:
    """Returns this rank's counts since the last update. A model without experts has none."""
    load = model.load_counter.take()
    return {} if load is None else {_LOAD: Metric(load, reduction="sum")}


def describe_expert_load(values: Mapping[str, Any]) -> dict[str, float]:
    """Returns the load of a layer's busiest and idlest expert, as means over the layers. An even share is 1."""
    load = values.get(_LOAD)
    if load is None:
        return {}
    layers = [counts[counts >= 0] for counts in np.atleast_2d(load) if counts.max() > 0]
    if not layers:
        return {}
    shares = [counts / counts.mean() for counts in layers]
    busiest, idlest = [share.max() for share in shares], [share.min() for share in shares]
    return {"expert_load_max": float(np.mean(busiest)), "expert_load_min": float(np.mean(idlest))}


def balance_routers(model: Model, update: Mapping[str, Any], rate: float) -> None:
    """Raises the bias of each expert that got fewer tokens than the mean by `rate`, and lowers that of the busier.

    The counts are whole numbers over the whole update, so every rank of any layout takes the same step.
    """
    if not rate or _LOAD not in update or not math.isfinite(update["grad_norm"]):
        return
    load = update[_LOAD]
    directions = np.sign(load.mean(-1, keepdims=True, where=load >= 0) - load)
    steps = upload(torch.from_numpy(rate * directions).float(), model.device)
    for layer, name in model.router_biases.items():
        bias = model.lm.get_buffer(name)
        bias += steps[layer, : bias.numel()].view_as(bias)


def warn_if_unbalanced(config: Config, model: Model, corpus: Corpus) -> None:
    """Warns of pretraining a mixture with neither kind of balancing, which lets a few experts take all tokens."""
    is_mixture = bool(model.load_counter.layers) or model.reads_router_logits
    is_pretraining = not config.model.model_path or corpus.trains_on_documents
    trains_routers = not config.model.lora.enable and not config.train.only_evaluates
    if not (is_mixture and is_pretraining and trains_routers) or model.shares_prompts:
        return
    if model.balance_coefficient or config.train.router_bias_rate:
        return
    if model.router_biases:
        remedy = "Set train.router_bias_rate, for example to 1e-3"
    elif model.balance_coefficient is not None:
        remedy = "Set model.model_config.router_aux_loss_coef, for example to 1e-3"
    else:
        remedy = "This model has no balancing loss and no bias that isotrain knows, so watch expert_load_max"
    log.warning(f"Nothing balances the experts' load, so a few experts may come to take most tokens. {remedy}.")
