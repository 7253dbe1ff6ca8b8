"""Models that don't train: the reference policy, and a teacher. They never come from a checkpoint."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.batch import Batch
from isotrain.data.edges.corpus import Corpus
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.build import build_model, transform_blocks
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.edges.weights import load_weights
from isotrain.modeling.model import Model
from isotrain.modeling.options.lora import as_it_started, keep_starting_adapter
from isotrain.parallel.mesh import Mesh, parameter_mesh
from isotrain.parallel.sharding import shard

log = logging.getLogger(__name__)

_TOKENIZER_PROBE = " The Café's 1234.5\n\n\tx_y  = f(z)"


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
    _check_teacher_tokenizer(teacher_config, corpus)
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


def _check_teacher_tokenizer(teacher_config: ModelConfig, corpus: Corpus) -> None:
    """A reference may lack tokens that the policy adds. A teacher would have nothing to teach about them."""
    path, ours, theirs = teacher_config.source, corpus.tokenizer, load_tokenizer(teacher_config)
    unknown = ours.get_vocab().keys() - theirs.get_vocab().keys()
    if unknown:
        raise UserError(
            f"The teacher {path} has another tokenizer, which lacks {min(unknown)}. Name a teacher that shares the "
            "student's tokenizer, and a data.chat_template that adds no tokens."
        )
    if ours.tokenize(_TOKENIZER_PROBE) != theirs.tokenize(_TOKENIZER_PROBE):
        raise UserError(
            f"The teacher {path} has another tokenizer, which splits text differently. Name a teacher that shares the "
            "student's tokenizer."
        )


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
