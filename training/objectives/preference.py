"""Objectives on preference pairs. In a batch, sequence 2i is pair i's chosen answer and 2i + 1 its rejected one."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.configs.schema import DPOOptions, RewardOptions
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result


def dpo_losses(policy: Tensor, reference: Tensor, lengths: Tensor, options: DPOOptions) -> tuple[Tensor, Tensor]:
    """From summed log-probabilities and lengths, each [pairs, 2]: each pair's loss, and its margin in reward."""
    beta, ratios = options.beta, policy - reference
    summed, averaged = ((x[:, 0] - x[:, 1]) for x in (ratios, ratios / lengths))
    margins = beta * (averaged if options.loss_type == "simpo" else summed)
    if options.loss_type == "ipo":
        return (averaged - 1 / (2 * beta)).square(), margins
    if options.loss_type == "hinge":
        return F.relu(1 - margins), margins
    if options.loss_type == "simpo":
        return -F.logsigmoid(margins - options.simpo_gamma), margins
    noise = options.label_smoothing  # zero unless the loss is the robust one
    return (noise * F.logsigmoid(-margins) - (1 - noise) * F.logsigmoid(margins)) / (1 - 2 * noise), margins


def dpo(options: DPOOptions, reference: Callable[[Batch], Tensor] | None, model: Model, batch: Batch) -> Result:
    """`reference` gives the starting policy's log-probability of each target."""
    sequences = upload(batch.sequences, model.device)

    def by_answer(values: Tensor) -> Tensor:  # in fp64, since a margin is a small difference of large sums
        return (
            torch.zeros(len(batch.ends), dtype=torch.float64, device=model.device)
            .index_add(0, sequences, values.double())
            .view(-1, 2)
        )

    before = by_answer(reference(batch) if reference else torch.zeros_like(sequences))
    policy, lengths = by_answer(model.logprobs(batch)), by_answer(torch.ones_like(sequences))
    losses, margins = dpo_losses(policy, before, lengths, options)
    if options.sft_weight:
        # A mean over the step's chosen tokens, where the rest is a mean over its pairs.
        losses = losses - options.sft_weight * policy[:, 0] * batch.totals["samples"] / batch.totals["chosen_tokens"]
    return _result(losses, margins)


def bradley_terry(options: RewardOptions, model: Model, batch: Batch) -> Result:
    chosen, rejected = model.scores(batch).view(-1, 2).unbind(1)
    wanted = upload(torch.tensor([sample.extra for sample in batch.samples]), model.device)
    losses = -F.logsigmoid(chosen - rejected - options.margin - wanted)
    return _result(losses + options.center_coefficient * (chosen + rejected).square(), chosen - rejected)


def _result(losses: Tensor, margins: Tensor) -> Result:
    return Result(losses.sum(), len(losses), {"accuracy": (margins > 0).sum(), "margin": margins.sum()})
