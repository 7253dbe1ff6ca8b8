"""GRPO and RLOO: advantages from rewards, and the loss from advantages."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrain.configs.schema import RLOptions
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result, sum_by_sequence
from isotrain.training.rl.rewards import Floats

_STD_FLOOR = 1e-4


class Outcome(NamedTuple):
    """What the loss needs to know of a completion. A sample's `extra` has one for each of its children."""

    advantage: float
    logprobs: list[float]  # as sampled


def is_flat(rewards: Floats) -> bool:
    """Tells whether a group's scored completions all have the same reward."""
    scored = rewards[~np.isnan(rewards)]
    return len(set(scored.tolist())) < 2


def advantages_of(rewards: Floats, step_rewards: Floats, options: RLOptions) -> Floats:
    """Returns one group's advantages. Completions with no score (NaN) are left out, and get 0."""
    if is_flat(rewards):
        return np.zeros_like(rewards)  # exactly, where a mean would leave rounding for the division to blow up
    centred: Floats = np.nan_to_num(rewards - np.nanmean(rewards))
    if options.algorithm == "rloo":
        count = int(np.count_nonzero(~np.isnan(rewards)))
        return centred * count / (count - 1)  # the same as taking off the mean of the others
    if options.scale_rewards == "none":
        return centred
    population = rewards if options.scale_rewards == "group" else step_rewards
    return centred / (float(np.nanstd(population, ddof=1)) + _STD_FLOOR)


def denominator(options: RLOptions, totals: dict[str, int]) -> int:
    """Returns what the step's loss is divided by. It counts the completions that the update skips too."""
    if options.algorithm == "rloo" or options.loss_type == "grpo":
        return totals["completions"]
    if options.loss_type == "dr_grpo":
        return totals["completions"] * options.max_completion_length
    return totals["target_tokens"]


def policy_gradient(
    options: RLOptions, reference: Callable[[Batch, float], Tensor] | None, model: Model, batch: Batch
) -> Result:
    """The clipped surrogate, with a ratio for each token (GRPO) or for each completion (RLOO)."""
    outcomes: list[Outcome] = list(itertools.chain.from_iterable(sample.extra for sample in batch.samples))
    advantages = upload(torch.tensor([outcome.advantage for outcome in outcomes]), model.device)
    lengths = upload(torch.tensor([len(outcome.logprobs) for outcome in outcomes]), model.device)
    sampled = list(itertools.chain.from_iterable(outcome.logprobs for outcome in outcomes))
    sampled_logprobs = upload(torch.tensor(sampled), model.device)
    completion_of_target = upload(batch.sequences, model.device)

    if options.kl_in_loss and reference and "reference" not in batch.memo:
        batch.memo["reference"] = reference(batch, options.scoring_temperature)
    logprobs = model.logprobs(batch, options.scoring_temperature)
    # The first update on a batch has the weights that sampled it, so the old policy needs no pass of its own.
    old_logprobs = batch.memo.setdefault("old", logprobs.detach())

    totals = batch.totals
    if options.algorithm == "rloo":
        ratios = sum_by_sequence(logprobs - old_logprobs, batch).exp()
        ratios_in_step = totals["completions"]
    else:
        ratios = (logprobs - old_logprobs).exp()
        advantages = advantages[completion_of_target]
        ratios_in_step = totals["target_tokens"]
    clipped_ratios = ratios.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
    losses = -torch.minimum(ratios * advantages, clipped_ratios * advantages)

    # Each is this micro-batch's share of a mean over the step, which the step's denominator turns into a sum.
    is_clipped = clipped_ratios * advantages < ratios * advantages
    shares = {
        "clipped_share": is_clipped.sum() / ratios_in_step,
        "logprob_gap": (sampled_logprobs - old_logprobs).abs().sum() / max(totals["updated_tokens"], 1),
    }
    if options.kl_in_loss:
        gap = batch.memo["reference"] - logprobs
        kl = (gap.expm1() - gap) * ratios  # with the ratio, its gradient too is an unbiased estimate
        losses = losses + options.beta * kl
        shares["kl"] = kl.sum() / totals["target_tokens"]
    if options.algorithm == "grpo" and options.loss_type == "grpo":
        losses = losses / lengths[completion_of_target]

    # The completions that are updated on share the step's whole denominator between them.
    step_denominator = denominator(options, totals)
    weight = step_denominator * len(outcomes) / max(totals["updated"], 1)
    return Result(losses.sum(), weight, {name: share * step_denominator for name, share in shares.items()})
