"""Objectives on preference pairs. Sequence 2i of a batch is pair i's chosen answer, and 2i + 1 its rejected one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.configs.options.tasks import DPOOptions, RewardOptions
from isotrain.configs.schema import Config
from isotrain.data.batch import Batch
from isotrain.data.edges.corpus import Corpus
from isotrain.data.options.pairs import choose_padding
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result, sum_by_sequence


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


def give_one_score(hf_config: HFConfig, config: Config, corpus: Corpus, stored: dict[str, Any]) -> None:
    """Makes it the config of a reward model. `stored` is that of the checkpoint, if there is one."""
    hf_config.num_labels = 1
    text = hf_config.get_text_config()  # an adapter is loaded with its base's padding token
    own_id = getattr(text, "pad_token_id", None)
    is_fixed = config.model.lora.enable and stored.get("pad_token_id", own_id) == own_id
    text.pad_token_id = choose_padding(corpus.text_tokenizer, own_id if is_fixed else None)
