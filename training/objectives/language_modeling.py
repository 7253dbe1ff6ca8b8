"""Objectives with a loss for each target token: cross-entropy, and any other function of the logits."""

import torch
from torch import Tensor

from isotrain.data.batch import Batch
from isotrain.modeling.experts import Balance
from isotrain.modeling.head import TargetLogits, TokenLoss
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives.result import Result


def language_model(model: Model, batch: Batch) -> Result:
    """Cross-entropy, with each target weighing the same. This is the objective of pretraining and SFT."""
    loss, balance = model.loss_sum(batch)
    return _result(model, batch, {"loss": loss}, balance)


def token_loss(model: Model, batch: Batch, loss: TokenLoss, *inputs: Tensor | TargetLogits) -> Result:
    """Applies `loss(logits, targets, *inputs)` to the batch's targets, a chunk at a time.

    For n targets, the function gets fp32 logits [n, V] and token ids [n]. It returns a dict of [n] tensors: "loss" is
    minimised through the logits, and the rest are logged. Each is averaged over the step's targets. Any `inputs` have
    an entry for each of the batch's targets, and the function gets the chunk's.
    """
    sums, balance = model.token_loss_sums(batch, loss, inputs)
    return _result(model, batch, sums, balance)


def _result(model: Model, batch: Batch, sums: dict[str, Tensor], balance: Balance | None) -> Result:
    """Adds the balancing loss of a mixture of experts. The logged loss leaves it out."""
    if balance is None:
        metrics = {name: total for name, total in sums.items() if name != "loss"}
        return Result(sums["loss"], len(batch.targets), metrics)
    # A packed row's balancing loss counts as often as the row has targets, so it is averaged as the main loss is.
    row_of_target = batch.rows[batch.predicted_from]
    targets_in_row = torch.zeros(batch.row_count).index_add(0, row_of_target, torch.ones(len(row_of_target)))
    balance_loss = (balance.losses * upload(targets_in_row, model.device)).sum()
    loss = sums["loss"] + (model.balance_coefficient or 0.0) * balance_loss
    return Result(loss, len(batch.targets), sums | {"balance_loss": balance_loss}, balance.load)
