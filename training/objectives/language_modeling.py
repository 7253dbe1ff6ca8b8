"""Objectives with a loss for each target token: cross-entropy, distillation, and any other function of the logits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.configs.schema import DistillOptions
from isotrain.data.batch import Batch
from isotrain.modeling.head import TargetLogits, TokenLoss, check_token_values, cross_entropy
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives.result import Result

_WITHOUT_Z_LOSS = "_without_z_loss"


def language_model(model: Model, batch: Batch) -> Result:
    """Cross-entropy, with each target weighing the same. This is the objective of pretraining and SFT."""
    if model.z_loss:  # the head's own cross-entropy is faster, but can't add to the loss
        return token_loss(model, batch, cross_entropy)
    sums, balance = model.cross_entropy_sums(batch)
    return _result(model, batch, sums, balance)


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


def distill(options: DistillOptions, teacher: Model, model: Model, batch: Batch) -> Result:
    """The student learns the teacher's whole distribution over each target.

    The loss is KL(teacher, student) times the temperature squared, plus a multiple of the cross-entropy on the data.
    """
    return token_loss(model, batch, partial(_kl_losses, options), teacher.target_logits(batch))


def _kl_losses(options: DistillOptions, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> dict[str, Tensor]:
    # Models with one tokenizer may still pad their vocabularies to different sizes. The teacher's distribution is over
    # the tokens that both have, and the student's over all of its own.
    shared = min(logits.shape[-1], teacher_logits.shape[-1])
    teacher_logprobs = F.log_softmax(teacher_logits[:, :shared] / options.temperature, dim=-1)
    logprobs = F.log_softmax(logits / options.temperature, dim=-1)[:, :shared]
    kl = torch.linalg.vecdot(teacher_logprobs.exp(), teacher_logprobs - logprobs)

    # The temperature shrinks the gradient by its square, which this factor undoes.
    loss = kl * options.temperature**2
    if options.sft_weight:
        cross_entropy = F.cross_entropy(logits, targets, reduction="none")
        loss = loss + options.sft_weight * cross_entropy
    else:  # only to log it
        cross_entropy = F.cross_entropy(logits.detach(), targets, reduction="none")
    is_likeliest = logits.argmax(-1) == targets
    return {"loss": loss, "teacher_kl": kl, "cross_entropy": cross_entropy, "token_accuracy": is_likeliest}


def _with_z_loss(weight: float, loss: TokenLoss, logits: Tensor, targets: Tensor, *inputs: Tensor) -> dict[str, Tensor]:
    """Adds a pull of the softmax's normaliser towards one, which keeps the logits from drifting."""
    values = loss(logits, targets, *inputs)
    check_token_values(values, targets)
    z_loss = logits.logsumexp(-1).square()
    return {**values, "loss": values["loss"] + weight * z_loss, "z_loss": z_loss, _WITHOUT_Z_LOSS: values["loss"]}


def _result(model: Model, batch: Batch, sums: dict[str, Tensor], balance: Tensor | None) -> Result:
    """Adds the balancing loss of a mixture of experts. The logged loss leaves that out, and the z-loss."""
    metrics = {name: total for name, total in sums.items() if name != "loss"}
    if _WITHOUT_Z_LOSS in metrics:
        metrics["loss"] = metrics.pop(_WITHOUT_Z_LOSS)
    if balance is None:
        return Result(sums["loss"], len(batch.targets), metrics)
    # A packed row's balancing loss counts as often as the row has targets, so it is averaged as the main loss is.
    row_of_target = batch.rows[batch.predicted_from]
    targets_in_row = torch.zeros(batch.row_count).index_add(0, row_of_target, torch.ones(len(row_of_target)))
    balance_loss = (balance * upload(targets_in_row, model.device)).sum()
    loss = sums["loss"] + (model.balance_coefficient or 0.0) * balance_loss
    return Result(loss, len(batch.targets), {"loss": sums["loss"], **metrics, "balance_loss": balance_loss})
