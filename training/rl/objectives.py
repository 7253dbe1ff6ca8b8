"""GRPO and RLOO: advantages from rewards, and the loss from advantages."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from isotrain.configs.options.tasks import RLOptions
from isotrain.configs.schema import require
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result, sum_by_sequence

_STD_FLOOR = 1e-4


class Outcome(NamedTuple):
    """What the loss needs to know of a completion. A sample's `extra` has one for each of its children."""

    advantage: float
    logprobs: list[float]  # as sampled
    lane: int
    member: int


def outcomes_of(batch: Batch) -> list[Outcome]:
    """Returns the outcome of each of the batch's sequences."""
    return [outcome for sample in batch.samples for outcome in sample.extra]


def sampled_logprobs(batch: Batch) -> Tensor:
    return torch.tensor([logprob for outcome in outcomes_of(batch) for logprob in outcome.logprobs])


def is_flat(rewards: list[float]) -> bool:
    """Tells whether a group's scored completions all have the same reward."""
    return len({reward for reward in rewards if not math.isnan(reward)}) < 2


def advantages_of(rewards: list[float], step_rewards: list[float], options: RLOptions) -> npt.NDArray[np.float64]:
    """Returns one group's advantages. Completions with no score (NaN) are left out, and get 0."""
    if is_flat(rewards):
        return np.zeros(len(rewards))  # exactly, where a mean would leave rounding for the division to blow up
    centred: npt.NDArray[np.float64] = np.nan_to_num(np.array(rewards) - np.nanmean(rewards))
    if options.algorithm == "rloo":
        count = int(np.count_nonzero(~np.isnan(rewards)))
        return centred * count / (count - 1)  # the same as taking off the mean of the others
    if options.scale_rewards == "none":
        return centred
    population = rewards if options.scale_rewards == "group" else step_rewards
    return centred / (float(np.nanstd(population, ddof=1)) + _STD_FLOOR)


def denominator(options: RLOptions, totals: dict[str, int]) -> int:
    """Returns what the step's loss is divided by. It counts the completions with no advantage too."""
    if options.algorithm == "rloo" or options.loss_type == "grpo":
        return totals["completions"]
    if options.loss_type == "dr_grpo":
        return totals["completions"] * options.max_completion_length
    return totals["unmasked_tokens"]


def policy_gradient(
    options: RLOptions,
    reference: Callable[[Batch, float], Tensor] | None,
    model: Model,
    batch: Batch,
    teacher: Model | None = None,
) -> Result:
    """The clipped surrogate, with a loss for each token (GRPO) or for each completion (RLOO)."""
    require(teacher or not options.teacher_path, "This script loads no teacher: copy tasks/train_rl.py anew.")
    outcomes = outcomes_of(batch)
    advantages = upload(torch.tensor([outcome.advantage for outcome in outcomes]), model.device)
    lengths = upload(torch.tensor([len(outcome.logprobs) for outcome in outcomes]), model.device)
    sampled = upload(sampled_logprobs(batch), model.device)
    completion_of_target = upload(batch.sequences, model.device)

    if options.kl_in_loss and reference and "reference" not in batch.memo:
        batch.memo["reference"] = reference(batch, options.scoring_temperature)
    if teacher and "teacher" not in batch.memo:
        with torch.no_grad():
            batch.memo["teacher"] = teacher.logprobs(batch, options.scoring_temperature)
    logprobs = model.logprobs(batch, options.scoring_temperature)
    # The first update on a batch has the weights that sampled it, so the old policy needs no pass of its own.
    old_logprobs = batch.memo.setdefault("old", logprobs.detach())
    sampling_gaps = old_logprobs - sampled

    # Each share is this micro-batch's part of a mean over the step, which the step's denominator turns into a sum.
    totals = batch.totals
    tokens_in_step = max(totals["unmasked_tokens"], 1)
    shares = {"logprob_gap": sampling_gaps.abs().sum() / max(totals["updated_tokens"], 1)}

    log_ratios = logprobs - old_logprobs
    share_of_a_ratio: float | Tensor = 1 / tokens_in_step
    if options.algorithm == "rloo":
        log_ratios, sampling_gaps = sum_by_sequence(log_ratios, batch), sum_by_sequence(sampling_gaps, batch)
        share_of_a_ratio = 1 / totals["completions"]
    else:
        advantages = advantages[completion_of_target]
    ratios = token_ratios = log_ratios.exp()
    if options.importance_sampling_level == "sequence":
        # The value is the completion's and the gradient the token's own, so that a teacher can credit single tokens.
        means = sum_by_sequence(log_ratios.detach(), batch) / lengths
        ratios = (means[completion_of_target] + (log_ratios - log_ratios.detach())).exp()
        share_of_a_ratio = 1 / (lengths[completion_of_target] * totals["completions"])
    if teacher:
        teacher_gaps = batch.memo["teacher"] - old_logprobs
        advantages = advantages + options.teacher_weight * teacher_gaps
        shares["teacher_kl"] = -teacher_gaps.sum() / tokens_in_step

    clipped_ratios = ratios.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
    losses = -torch.minimum(ratios * advantages, clipped_ratios * advantages)
    is_clipped = clipped_ratios * advantages < ratios * advantages
    shares = {"clipped_share": (is_clipped * share_of_a_ratio).sum()} | shares
    if options.engine == "vllm":  # its kernels are not the update's, so it samples from a slightly different policy
        losses = losses * sampling_gaps.exp().clamp(max=options.vllm_importance_sampling_clip_max)
    if options.kl_in_loss:
        gap = batch.memo["reference"] - logprobs
        kl = (gap.expm1() - gap) * token_ratios  # with the ratio, its gradient too is an unbiased estimate
        losses = losses + options.beta * kl
        shares["kl"] = kl.sum() / tokens_in_step
    if options.algorithm == "grpo" and options.loss_type == "grpo":
        losses = losses / lengths[completion_of_target]

    # The completions that are updated on share the step's whole denominator between them.
    step_denominator = denominator(options, totals)
    weight = step_denominator * len(outcomes) / max(totals["updated"], 1)
    return Result(losses.sum(), weight, {name: share * step_denominator for name, share in shares.items()})
