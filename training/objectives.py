"""Objectives. Each is a function from the model and a micro-batch to sums, which the step divides once.

In a batch of preference pairs, sequence 2i is pair i's chosen answer and 2i + 1 its rejected one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.configs.schema import DistillOptions, DPOOptions, RewardOptions
from isotrain.data.batch import Batch
from isotrain.modeling.head import TargetLogits, TokenLoss, check_token_values, cross_entropy
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.world import upload
from isotrain.training.metrics import WEIGHT, Metric

_WITHOUT_Z_LOSS = "_without_z_loss"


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
            if isinstance(value, Metric):
                metrics[name] = value
            elif batch.is_dummy:  # where a mean over no targets would be NaN
                metrics[name] = Metric(0.0)
            else:
                metrics[name] = Metric(value)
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


def dpo(options: DPOOptions, reference: Callable[[Batch], Tensor] | None, model: Model, batch: Batch) -> Result:
    """DPO and its variants. `reference` gives the starting policy's log-probability of each target."""
    ones = torch.ones(len(batch.targets), device=model.device)
    reference_logprobs = reference(batch) if reference else torch.zeros_like(ones)
    policy = _sum_by_answer(model.logprobs(batch), batch)
    lengths = _sum_by_answer(ones, batch)
    losses, margins = dpo_losses(policy, _sum_by_answer(reference_logprobs, batch), lengths, options)
    if options.sft_weight:
        # This term is a mean over the step's chosen tokens, where the rest is a mean over its pairs.
        chosen = policy[:, 0]
        losses = losses - options.sft_weight * chosen * batch.totals["samples"] / batch.totals["chosen_tokens"]
    return _pair_result(losses, margins)


def dpo_losses(policy: Tensor, reference: Tensor, lengths: Tensor, options: DPOOptions) -> tuple[Tensor, Tensor]:
    """Returns each pair's loss and its margin in reward, from summed log-probabilities and lengths, each [pairs, 2]."""
    beta = options.beta
    log_ratios = policy - reference
    lead = log_ratios[:, 0] - log_ratios[:, 1]
    mean_log_ratios = log_ratios / lengths
    lead_per_token = mean_log_ratios[:, 0] - mean_log_ratios[:, 1]

    if options.loss_type == "simpo":
        margins = beta * lead_per_token
        return -F.logsigmoid(margins - options.simpo_gamma), margins
    margins = beta * lead
    if options.loss_type == "ipo":
        return (lead_per_token - 1 / (2 * beta)).square(), margins
    if options.loss_type == "hinge":
        return F.relu(1 - margins), margins
    noise = options.label_smoothing  # zero unless the loss is the robust one
    losses = noise * F.logsigmoid(-margins) - (1 - noise) * F.logsigmoid(margins)
    return losses / (1 - 2 * noise), margins


def bradley_terry(options: RewardOptions, model: Model, batch: Batch) -> Result:
    """The reward model's loss: the chosen answer's score should lead the rejected one's by a margin."""
    chosen, rejected = model.scores(batch).view(-1, 2).unbind(1)
    margins_of_rows = upload(torch.tensor([sample.extra for sample in batch.samples]), model.device)
    losses = -F.logsigmoid(chosen - rejected - options.margin - margins_of_rows)
    losses = losses + options.center_coefficient * (chosen + rejected).square()
    return _pair_result(losses, chosen - rejected)


def _sum_by_answer(values: Tensor, batch: Batch) -> Tensor:
    """Returns [pairs, 2] in fp64, since a margin is a small difference of large sums."""
    return sum_by_sequence(values.double(), batch).view(-1, 2)


def _pair_result(losses: Tensor, margins: Tensor) -> Result:
    return Result(losses.sum(), len(losses), {"accuracy": (margins > 0).sum(), "margin": margins.sum()})
