"""Tiny models with wide random weights, since a near-uniform model hides leaks."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support import SAMPLE

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **_MIXED},
    "gemma3_text": _MIXED,
    "gemma4_text": {
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
        **_MIXED,
    },
    "phi3": {"sliding_window": 8},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7},
    "cohere": {"logit_scale": 0.3},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {"num_local_experts": 4, **_EXPERTS, **_MIXED},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
}
# Those that the probe must send down a slower path, with the reason it gives.
SLOW_FAMILIES = {
    "qwen3_5_text": (
        {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        "carry state",
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "carry state"),
    "bloom": ({}, "side by side"),
    "llama4_text": (
        {"attention_chunk_size": 32, "intermediate_size_mlp": 48, "num_local_experts": 2, "router_aux_loss_coef": 0.0},
        "chunked_attention",
    ),
    "mamba2": ({"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8}, "can't be replaced"),
    "bamba": (
        {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
        "side by side",
    ),
    "hyperclovax": ({"logits_scaling": 3.0}, "logits for every token"),
}


def save_tiny_model(folder, family="qwen3", dtype=torch.float32, seed=0, **changes):
    own = FAMILIES[family] if family in FAMILIES else SLOW_FAMILIES[family][0]
    fields = _COMMON | own | changes
    if family in ("gpt2", "bloom"):
        fields = {k: v for k, v in fields.items() if k not in ("head_dim", "num_key_value_heads", "intermediate_size")}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start alike everywhere, which would hide a mix-up
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(folder)
    return folder


def load_plain(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.arange(5, 45)[None]).logits
