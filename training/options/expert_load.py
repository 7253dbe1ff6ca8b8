"""Logs the load of a mixture's experts, and evens it out through the routers' biases, as DeepSeek-V3 does."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.modeling.model import Model
from isotrain.modeling.options.experts import Routers
from isotrain.parallel.world import upload
from isotrain.training.metrics import Metric

log = logging.getLogger(__name__)

_LOAD = "_routed_tokens"  # [layers, experts]


@dataclass
class ExpertLoad:
    """The optimizer of a mixture has one. `rate` is train.router_bias_rate."""

    model: Model
    routers: Routers
    rate: float

    def measure(self) -> dict[str, Metric]:
        """Returns this rank's counts since the last update."""
        load = self.routers.take_load()
        return {} if load is None else {_LOAD: Metric(load, reduction="sum")}

    def describe(self, values: Mapping[str, Any]) -> dict[str, float]:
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

    def balance(self, update: Mapping[str, Any]) -> None:
        """Raises the bias of each expert that got fewer tokens than the mean, and lowers that of the busier.

        The counts are whole numbers over the whole update, so every rank of any layout takes the same step.
        """
        if not self.rate or _LOAD not in update:
            return
        load = update[_LOAD]
        directions = np.sign(load.mean(-1, keepdims=True, where=load >= 0) - load)
        steps = upload(torch.from_numpy(self.rate * directions).float(), self.model.device)
        for layer, name in self.routers.biases.items():
            bias = self.model.lm.get_buffer(name)
            bias += steps[layer, : bias.numel()].view_as(bias)

    def warn_if_unbalanced(self, config: Config, corpus: Corpus) -> None:
        """Warns of pretraining a mixture with neither kind of balancing, which lets a few experts take all tokens."""
        is_pretraining = not config.model.model_path or corpus.trains_on_documents
        trains_routers = not config.model.lora.enable and not config.train.only_evaluates
        if not (is_pretraining and trains_routers) or self.model.shares_prompts:
            return
        if self.routers.coefficient or config.train.router_bias_rate:
            return
        if self.routers.biases:
            remedy = "Set train.router_bias_rate, for example to 1e-3"
        elif self.routers.coefficient is not None:
            remedy = "Set model.model_config.router_aux_loss_coef, for example to 1e-3"
        else:
            remedy = "This model has no balancing loss and no bias that isotrain knows, so watch expert_load_max"
        log.warning(f"Nothing balances the experts' load, so a few experts may come to take most tokens. {remedy}.")
