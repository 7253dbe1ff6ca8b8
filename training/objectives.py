"""Objectives. Each is a function from the model and a micro-batch to sums, which the step divides once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.data.batch import Batch
from isotrain.modeling.head import WITHOUT_Z_LOSS, TargetLogits, TokenLoss, check_token_values, cross_entropy
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.world import upload
from isotrain.training.metrics import CROSS_ENTROPY, WEIGHT, Metric


@dataclass
class Result:
    """What an objective gives for one micro-batch.

    `loss` is a sum over `weight` things, such as targets or pairs. The step divides the loss and its gradient by the
    weight of the whole global batch, which is why the result doesn't depend on how that batch was divided up. A plain
    number among the `metrics` is such a sum too, and a `Metric` says for itself how it reduces.
    """

    loss: Tensor
    weight: float
    metrics: Mapping[str, Tensor | float | Metric] = field(default_factory=dict)

    def to_metrics(self, batch: Batch, mesh: Mesh) -> dict[str, Metric]:
        """Returns this rank's part of each metric. The ranks of a sequence group have equal results, so one counts."""
        self._check()
        if not mesh.is_first_in_sequence_group:
            return {}
        metrics = {WEIGHT: Metric.sum(0.0 if batch.is_dummy else self.weight)}
        for name, value in {"loss": self.loss, **self.metrics}.items():
            if not isinstance(value, Metric):
                value = Metric(0.0 if batch.is_dummy else value)  # where a mean over no targets would be NaN
            metrics[name] = value
        return metrics

    def _check(self) -> None:
        for name, metric in {"loss": self.loss, "weight": self.weight, **self.metrics}.items():
            value = metric.value if isinstance(metric, Metric) else metric
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UserError(f"The objective's {name} has shape {list(value.shape)}. Sum it to one number.")
        if torch.is_grad_enabled() and not getattr(self.loss, "requires_grad", False):
            raise UserError(
                "The objective's loss has no gradient. Compute it from the model on every batch, even on a dummy batch "
                "with no targets, since the other ranks wait for this one in every layer."
            )


Objective = Callable[[Model, Batch], Result]


def sum_by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """Sums one value for each target, [N], into one for each sequence, [sequences]."""
    sums = torch.zeros(len(batch.ends), dtype=values.dtype, device=values.device)
    return sums.index_add(0, upload(batch.sequences, values.device), values)


def language_model(model: Model, batch: Batch) -> Result:
    """Cross-entropy, with each target weighing the same. This is the objective of pretraining and SFT."""
    if model.z_loss:  # the head's own cross-entropy is faster, but can't add to the loss
        result = token_loss(model, batch, cross_entropy)
    else:
        result = _result(model, batch, *model.cross_entropy_sums(batch))
    result.metrics = {**result.metrics, CROSS_ENTROPY: result.metrics.get("loss", result.loss)}
    return result


def token_loss(model: Model, batch: Batch, loss: TokenLoss, *inputs: Tensor | TargetLogits) -> Result:
    """Applies `loss(logits, targets, *inputs)` to the batch's targets, a chunk at a time.

    For n targets, the function gets fp32 logits [n, V] and token ids [n]. It returns a dict of [n] tensors: "loss" is
    minimised through the logits, and the rest are logged. Each is averaged over the step's targets. Any `inputs` have
    an entry for each of the batch's targets, and the function gets the chunk's. `train.z_loss` is added here.
    """
    if model.z_loss:
        loss = partial(_with_z_loss, model.z_loss, loss)
    sums, balance = model.token_loss_sums(batch, loss, inputs)
    return _result(model, batch, sums, balance)


def _with_z_loss(weight: float, loss: TokenLoss, logits: Tensor, targets: Tensor, *inputs: Tensor) -> dict[str, Tensor]:
    """Adds a pull of the softmax's normaliser towards one, which keeps the logits from drifting."""
    values = loss(logits, targets, *inputs)
    check_token_values(values, targets)
    z_loss = logits.logsumexp(-1).square()
    return {**values, "loss": values["loss"] + weight * z_loss, "z_loss": z_loss, WITHOUT_Z_LOSS: values["loss"]}


def _result(model: Model, batch: Batch, sums: dict[str, Tensor], balance: Tensor | None) -> Result:
    """Adds the balancing loss of a mixture of experts. The logged loss leaves that out, and the z-loss."""
    metrics = {name: total for name, total in sums.items() if name != "loss"}
    if WITHOUT_Z_LOSS in metrics:
        metrics["loss"] = metrics.pop(WITHOUT_Z_LOSS)
    if balance is None or model.routers is None:
        return Result(sums["loss"], len(batch.targets), metrics)
    # A packed row's balancing loss counts as often as the row has targets, so it is averaged as the main loss is.
    row_of_target = batch.rows[batch.predicted_from]
    targets_in_row = torch.zeros(batch.row_count).index_add(0, row_of_target, torch.ones(len(row_of_target)))
    balance_loss = (balance * upload(targets_in_row, model.device)).sum()
    loss = sums["loss"] + (model.routers.coefficient or 0.0) * balance_loss
    return Result(loss, len(batch.targets), {"loss": sums["loss"], **metrics, "balance_loss": balance_loss})
