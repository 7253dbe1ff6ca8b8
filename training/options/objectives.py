"""The objectives of distillation, DPO and reward models, and the frozen models that a policy is compared with.

In a batch of pairs, sequence 2i is pair i's chosen answer, and 2i + 1 its rejected one. A frozen model never comes from
a checkpoint.
"""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.configs.options.tasks import DistillOptions, DPOOptions, RewardOptions
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.batch import Batch
from isotrain.data.edges.corpus import Corpus
from isotrain.data.options.pairs import choose_padding
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.build import build_model, transform_blocks
from isotrain.modeling.edges.hf_config import HFConfig, load_hf_config
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.edges.weights import load_weights
from isotrain.modeling.model import Model
from isotrain.modeling.options.lora import as_it_started, keep_starting_adapter
from isotrain.parallel.mesh import Mesh, parameter_mesh
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import upload
from isotrain.training.objectives import Result, sum_by_sequence, token_loss
from isotrain.training.options.sources import EACH_PAIR

log = logging.getLogger(__name__)

_DPO_METRICS = ("chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob")
_TOKENIZER_PROBE = " The Café's 1234.5\n\n\tx_y  = f(z)"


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
    cross_entropy = F.cross_entropy(logits if options.sft_weight else logits.detach(), targets, reduction="none")
    if options.sft_weight:
        loss = loss + options.sft_weight * cross_entropy
    is_likeliest = logits.argmax(-1) == targets
    return {"loss": loss, "teacher_kl": kl, "cross_entropy": cross_entropy, "token_accuracy": is_likeliest}


def dpo(options: DPOOptions, reference: Callable[[Batch], Tensor] | None, model: Model, batch: Batch) -> Result:
    """DPO and its variants. `reference` gives the starting policy's log-probability of each target."""
    ones = torch.ones(len(batch.targets), device=model.device)
    reference_logprobs = reference(batch) if reference else torch.zeros_like(ones)
    policy = _sum_by_answer(model.logprobs(batch), batch)
    lengths = _sum_by_answer(ones, batch)
    log_ratios = policy - _sum_by_answer(reference_logprobs, batch)
    losses, margins = dpo_losses(log_ratios, lengths, options)
    if options.sft_weight:
        # This term is a mean over the step's chosen tokens, where the rest is a mean over its pairs.
        chosen = policy[:, 0]
        losses = losses - options.sft_weight * chosen * batch.totals["samples"] / batch.totals["chosen_tokens"]
    rewards = options.beta * (log_ratios / lengths if options.loss_type == "simpo" else log_ratios)
    sums = torch.cat([rewards, policy], 1).detach().sum(0)
    return _pair_result(batch, losses, margins, **dict(zip(_DPO_METRICS, sums, strict=True)))


def dpo_losses(log_ratios: Tensor, lengths: Tensor, options: DPOOptions) -> tuple[Tensor, Tensor]:
    """Returns each pair's loss and its margin in reward, from its answers' log-ratios and lengths, each [pairs, 2]."""
    beta = options.beta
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
    return _pair_result(batch, losses, chosen - rejected)


def _sum_by_answer(values: Tensor, batch: Batch) -> Tensor:
    """Returns [pairs, 2] in fp64, since a margin is a small difference of large sums."""
    return sum_by_sequence(values.double(), batch).view(-1, 2)


def _pair_result(batch: Batch, losses: Tensor, margins: Tensor, **metrics: Tensor) -> Result:
    batch.memo[EACH_PAIR] = losses.detach()
    return Result(losses.sum(), len(losses), {"accuracy": (margins > 0).sum(), "margin": margins.sum(), **metrics})


def give_one_score(hf_config: HFConfig, config: Config, corpus: Corpus, stored: dict[str, Any]) -> None:
    """Makes it the config of a reward model. `stored` is that of the checkpoint, if there is one."""
    hf_config.num_labels = 1
    text = hf_config.get_text_config()  # an adapter is loaded with its base's padding token
    own_id = getattr(text, "pad_token_id", None)
    is_fixed = config.model.lora.enable and stored.get("pad_token_id", own_id) == own_id
    text.pad_token_id = choose_padding(corpus.text_tokenizer, own_id if is_fixed else None)


def frozen_model_config(config: ModelConfig, path: str | None, corpus: Corpus, key: str) -> ModelConfig | None:
    """Describes the model at `path`, once its tokens are known to mean what they mean to the model that trains."""
    if path is None:
        return None
    frozen = ModelConfig(model_path=path, trust_remote_code=config.trust_remote_code)
    load_hf_config(frozen, key=key)
    if not load_tokenizer(frozen).get_vocab().items() <= corpus.tokenizer.get_vocab().items():
        raise UserError(
            f"{key}: {path} has another tokenizer. Name a model that shares the tokenizer of the one that trains. "
            "If it only has more special tokens, name it in model.tokenizer_path too."
        )
    return frozen


def load_teacher(config: Config, teacher_config: ModelConfig, student: Model, corpus: Corpus, tokens: int = 0) -> Model:
    """A reference may lack tokens that the policy adds. A teacher would have nothing to teach about them."""
    ours, theirs = corpus.tokenizer, load_tokenizer(teacher_config)
    unknown = ours.get_vocab().keys() - theirs.get_vocab().keys()
    if unknown or ours.tokenize(_TOKENIZER_PROBE) != theirs.tokenize(_TOKENIZER_PROBE):
        fault = f"lacks {min(unknown)}" if unknown else "splits text differently"
        raise UserError(
            f"The teacher {teacher_config.source} has another tokenizer, which {fault}. It must be the student's, "
            "with any tokens that data.chat_template adds."
        )
    log.info(f"Teacher: {teacher_config.source}.")
    config, mesh = teacher_layout(config, student.mesh)
    return _load_frozen(config, teacher_config, mesh, max(tokens, len(corpus.tokenizer)), student.shares_prompts)


def teacher_layout(config: Config, mesh: Mesh) -> tuple[Config, Mesh]:
    """A teacher may be far larger than its student, so it is resharded after each block whatever the student does."""
    fsdp = dataclasses.replace(config.train.accelerator.fsdp_config, fsdp_mode="fsdp2", reshard_after_forward=True)
    accelerator = dataclasses.replace(config.train.accelerator, fsdp_config=fsdp)
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, accelerator=accelerator))
    if mesh.parameters.size(-1) == 1 and mesh.world.size > 1:  # in place of DDP's, one that shards over all ranks
        mesh = dataclasses.replace(mesh, parameters=parameter_mesh(mesh.world, dp_replicate=1))
    return config, mesh


class Reference:
    """The policy as it started, or another model in its place. Calling it gives each target's log-probability.

    Make it before the policy is sharded: with LoRA, the policy itself serves, under its starting adapter.
    `isotrain plan` passes a `load` that reads no weights.
    """

    def __init__(
        self,
        config: Config,
        source: ModelConfig | None,
        policy: Model,
        mesh: Mesh,
        tokens: int,
        load: Callable[..., Model] | None = None,
    ) -> None:
        trained = [name for name, parameter in policy.lm.named_parameters() if parameter.requires_grad]
        self.is_policy = source is None and config.model.lora.enable and all(".lora_" in name for name in trained)
        if self.is_policy:
            self.model = policy
            if config.model.lora.adapter_path:
                keep_starting_adapter(policy.lm, policy.dtype)
            return

        frozen = source or config.model
        starting_adapter = dataclasses.replace(frozen.lora, enable=bool(frozen.lora.adapter_path))
        frozen = dataclasses.replace(frozen, lora=starting_adapter)
        if load is None:  # the planner builds one for each layout
            log.info(f"Reference: a frozen copy of {frozen.source}.")
        self.model = (load or _load_frozen)(config, frozen, mesh, tokens, policy.shares_prompts)

    @torch.no_grad()
    def __call__(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        with as_it_started(self.model.lm) if self.is_policy else nullcontext():
            return self.model.logprobs(batch, temperature)


def _load_frozen(config: Config, frozen: ModelConfig, mesh: Mesh, tokens: int, shares_prompts: bool) -> Model:
    model = build_model(config, load_hf_config(frozen), mesh, tokens, frozen, shares_prompts=shares_prompts)
    shard(model, model.blocks, mesh, config.train, model.outer_layers)
    load_weights(model, config, mesh.world, frozen)
    choose_path(model, mesh, config.data.max_seq_len)
    transform_blocks(model, config.train)
    return model
