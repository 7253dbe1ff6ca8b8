"""GRPO and RLOO: advantages from rewards, and the loss from advantages."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrain.configs.schema import RLOptions
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result
from isotrain.training.rl.rewards import Floats

_STD_FLOOR = 1e-4


class Outcome(NamedTuple):
    """A sample's `extra` has one for each child."""

    advantage: float
    logprobs: list[float]  # as sampled


def is_flat(rewards: Floats) -> bool:
    return len(set(rewards[~np.isnan(rewards)].tolist())) < 2


def advantages_of(rewards: Floats, everyone: Floats, options: RLOptions) -> Floats:
    """For one group, given the rewards of the whole step too. Those with no score (NaN) are left out and get 0."""
    if is_flat(rewards):
        return np.zeros_like(rewards)  # exactly, where a mean would leave rounding for the division to blow up
    centred: Floats = np.nan_to_num(rewards - np.nanmean(rewards))
    count = int(np.count_nonzero(~np.isnan(rewards)))
    if options.algorithm == "rloo":
        return centred * count / (count - 1)  # the same as taking off the mean of the others
    if options.scale_rewards == "none":
        return centred
    return centred / (float(np.nanstd(rewards if options.scale_rewards == "group" else everyone, ddof=1)) + _STD_FLOOR)


def denominator(options: RLOptions, totals: dict[str, int]) -> int:
    """Of the whole step, with the completions that the update skips."""
    if options.algorithm == "rloo" or options.loss_type == "grpo":
        return totals["completions"]
    if options.loss_type == "dr_grpo":
        return totals["completions"] * options.max_completion_length
    return totals["target_tokens"]


def policy_gradient(
    options: RLOptions, reference: Callable[[Batch, float], Tensor] | None, model: Model, batch: Batch
) -> Result:
    """The clipped surrogate, with a ratio for each token (GRPO) or for each completion (RLOO)."""
    outcomes: list[Outcome] = [outcome for sample in batch.samples for outcome in sample.extra]
    sequences, advantages, lengths, sampled = (
        upload(torch.as_tensor(values), model.device)
        for values in (
            batch.sequences,
            [outcome.advantage for outcome in outcomes],
            [len(outcome.logprobs) for outcome in outcomes],
            [logprob for outcome in outcomes for logprob in outcome.logprobs],
        )
    )
    if options.kl_in_loss and reference and "reference" not in batch.memo:
        batch.memo["reference"] = reference(batch, options.scoring_temperature)
    logprobs = model.logprobs(batch, options.scoring_temperature)
    # The first update on a batch has the weights that sampled it, so the old policy needs no pass of its own.
    old = batch.memo.setdefault("old", logprobs.detach())

    is_rloo = options.algorithm == "rloo"
    if is_rloo:
        ratios = logprobs.new_zeros(len(outcomes)).index_add(0, sequences, logprobs - old).exp()
    else:
        ratios, advantages = (logprobs - old).exp(), advantages[sequences]
    bounded = ratios.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
    losses = -torch.minimum(ratios * advantages, bounded * advantages)

    totals, whole = batch.totals, denominator(options, batch.totals)
    means = {
        "clipped_share": (bounded * advantages < ratios * advantages).sum()
        / totals["completions" if is_rloo else "target_tokens"],
        "logprob_gap": (sampled - old).abs().sum() / max(totals["updated_tokens"], 1),
    }
    if options.kl_in_loss:
        gap = batch.memo["reference"] - logprobs
        kl = (gap.expm1() - gap) * ratios  # with the ratio, its gradient too is an unbiased estimate
        losses, means["kl"] = losses + options.beta * kl, kl.sum() / totals["target_tokens"]
    if not is_rloo and options.loss_type == "grpo":
        losses = losses / lengths[sequences]
    # The completions that are updated on share the whole denominator between them.
    weight = whole * len(outcomes) / max(totals["updated"], 1)
    return Result(losses.sum(), weight, {name: mean * whole for name, mean in means.items()})
