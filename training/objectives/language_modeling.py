"""What an objective is, and the one for pretraining and SFT."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload


@dataclass
class Result:
    """Sums over one micro-batch. The step divides them by the weight of the whole global batch."""

    loss: Tensor
    weight: float
    metrics: dict[str, Tensor] = field(default_factory=dict)  # the same names for every batch, a filler included
    expert_load: Tensor | None = None  # [layers, experts]


Objective = Callable[[Model, Batch], Result]


def language_model(model: Model, batch: Batch) -> Result:
    """Cross-entropy, with each target weighing the same."""
    loss, balance = model.loss_sum(batch)
    if balance is None:
        return Result(loss, len(batch.targets))
    # A row's balancing loss counts as often as the row has targets, so that it is averaged as the main loss is.
    targets = torch.zeros(batch.row_count).index_add(0, batch.rows[batch.sources], torch.ones(len(batch.sources)))
    balancing = (balance.losses * upload(targets, model.device)).sum()
    total = loss + (model.balance_coefficient or 0.0) * balancing
    return Result(total, len(batch.targets), {"loss": loss, "balance_loss": balancing}, balance.load)
