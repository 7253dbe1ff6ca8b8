"""The reference policy. It always comes from the starting weights, never from a checkpoint."""

import dataclasses
import logging
from contextlib import nullcontext

import torch
from torch import Tensor

from isotrain.configs.errors import UserError
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.batch import Batch
from isotrain.data.corpus import Corpus
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.lora import as_it_started, keep_starting_adapter
from isotrain.modeling.model import Model, build_model
from isotrain.modeling.probe import choose_path
from isotrain.modeling.weights import load_weights
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import shard

log = logging.getLogger(__name__)


def reference_source(config: ModelConfig, path: str | None, corpus: Corpus) -> ModelConfig | None:
    """The model at `path`, once it is known to read tokens as the policy does."""
    if path is None:
        return None
    source = ModelConfig(model_path=path, trust_remote_code=config.trust_remote_code)
    load_hf_config(source, key="dpo.ref_model_path")
    ours = corpus.tokenizer.get_vocab()
    if any(ours.get(token) != number for token, number in load_tokenizer(source).get_vocab().items()):
        raise UserError(f"dpo.ref_model_path: {path} has another tokenizer. Name a model that shares the policy's.")
    return source


class Reference:
    """Make it before the policy is sharded: with LoRA, the policy itself serves, under its starting adapter."""

    def __init__(self, config: Config, source: ModelConfig | None, policy: Model, mesh: Mesh, tokens: int) -> None:
        trains_embedding = policy.lm.get_input_embeddings().weight.requires_grad
        self.is_policy = source is None and config.model.lora.enable and not trains_embedding
        if self.is_policy:
            self.model = policy
            if config.model.lora.adapter_path:
                keep_starting_adapter(policy.lm, policy.dtype)
            return
        source = source or config.model
        source = dataclasses.replace(
            source, lora=dataclasses.replace(source.lora, enable=bool(source.lora.adapter_path))
        )
        log.info(f"Reference: a frozen copy of {source.source}.")
        self.model = build_model(config, load_hf_config(source), mesh, tokens, source)
        shard(self.model, self.model.blocks, mesh, config.train, self.model.outer_layers)
        load_weights(self.model, config, mesh.world, source)
        choose_path(self.model, mesh, config.data.max_seq_len)
        transform_blocks(self.model, config.train)

    @torch.no_grad()
    def __call__(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability."""
        with as_it_started(self.model.lm) if self.is_policy else nullcontext():
            return self.model.logprobs(batch, temperature)
