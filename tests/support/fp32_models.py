"""Tiny models of families that list tensors to keep in fp32, with values that bf16 would spoil."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support import SAMPLE

SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    # It lists a router's weight, and a frozen bias whose module is never called.
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0, "router_aux_loss_coef": 0.0},
    # Its bias is a buffer.
    "deepseek_v3": ROUTED | LATENT | {"first_k_dense_replace": 1},
    # It lists its output layer, and its attention's sinks, which share their module with weights in bf16.
    "hy_v4": ROUTED | LATENT | {"index_head_dim": 16, "index_n_heads": 2},
    # It has only the list for fp16.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "router_aux_loss_coef": 0.0},
}


def save_fp32_model(folder, family="ernie4_5_moe"):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | FAMILIES[family]))
    for name, tensor in model.state_dict().items():
        # Neither offset changes which experts are chosen, unless it is rounded to bf16.
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(100, 0.1)
        if name.endswith("mlp.gate.weight"):
            tensor.normal_(100 if family == "ernie4_5_moe" else 0, 0.2)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(folder)
    return folder
