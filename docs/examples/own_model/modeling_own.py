"""A small transformer with learned positions and a learned gain on attention. It has no KV cache or padding mask."""

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class OwnConfig(PreTrainedConfig):
    model_type = "own_model"  # its fields come from config.json


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.config = config
        self.attention_norm = nn.RMSNorm(size)
        self.qkv = nn.Linear(size, 3 * size)
        self.out = nn.Linear(size, size)
        self.gain = nn.Parameter(torch.tensor(1.0))  # a bare parameter starts with the value that it is given here
        self.mlp = nn.Sequential(nn.RMSNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))

    def forward(self, states, **kwargs):
        qkv = self.qkv(self.attention_norm(states)).unflatten(-1, (3, self.config.num_attention_heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each is [batch, heads, tokens, head size]
        # isotrain packs documents by putting its own function here, and `kwargs` tells that one where they end.
        attend = ALL_ATTENTION_FUNCTIONS.get(self.config._attn_implementation, ALL_ATTENTION_FUNCTIONS["sdpa"])
        attended, _ = attend(self, query, key, value, attention_mask=None, is_causal=True, **kwargs)
        states = states + self.gain * self.out(attended.flatten(2))
        return states + self.mlp(states)


class OwnModel(PreTrainedModel):
    """Turns tokens into hidden states. isotrain calls this, and applies the head itself, a chunk at a time."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Parameter(0.02 * torch.randn(config.max_position_embeddings, config.hidden_size))
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))  # sharded one by one
        self.norm = nn.RMSNorm(config.hidden_size)
        self.post_init()

    def forward(self, input_ids, position_ids=None, **kwargs):
        if position_ids is None:  # when documents are packed, they are given, and start anew with each one
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.embed_tokens(input_ids) + self.positions[position_ids]
        for layer in self.layers:
            states = layer(states, **kwargs)
        return BaseModelOutput(last_hidden_state=self.norm(states))


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig
    base_model_prefix = "model"  # the attribute that holds all but the head

    def __init__(self, config):
        super().__init__(config)
        self.model = OwnModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **kwargs):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
