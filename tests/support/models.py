"""Tiny models with wide random weights, since a near-uniform model hides leaks."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from support import SAMPLE

# Its markers are new to the tokenizers of these models.
OWN_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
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
_BIASED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
_BIASED |= {"num_hidden_layers": 3, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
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
    "deepseek_v3": _BIASED | _LATENT | {"num_key_value_heads": 4},
    "glm4_moe": _BIASED | {"use_qk_norm": True, "attention_bias": True},
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_MOE = _DELTA | FAMILIES["qwen3_moe"] | {"shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
_NEMOTRON |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
# Those with layers that carry state along the row.
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_MOE,
    "qwen3_next": _DELTA_MOE,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _HYBRID | _MAMBA | _EXPERTS | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},  # each block has both a mixer and attention
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, **_EXPERTS, "num_experts": 4},  # passes no arguments on
    "minimax": _HYBRID | _EXPERTS | {"num_local_experts": 4},  # has no convolution, and returns its last state too
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8, "num_attention_heads": None},
}
# Those that the probe must send down a slower path, with the reason it gives.
SLOW_FAMILIES = {
    "bloom": ({}, "side by side"),
    "llama4_text": (
        {"attention_chunk_size": 32, "intermediate_size_mlp": 48, "num_local_experts": 2, "router_aux_loss_coef": 0.0},
        "chunked_attention",
    ),
    "mamba": ({"state_size": 4, "num_attention_heads": None}, "carry state"),
    "hyperclovax": ({"logits_scaling": 3.0}, "logits for every token"),
}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
_QWEN_VL = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
# The fields of each one's text model, and of its vision tower.
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma3_text"], _VISION | {"image_size": 16, "patch_size": 1}),
    "gemma4": (
        FAMILIES["gemma4_text"] | {"pad_token_id": 0},
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16, "standardize": True},
    ),
    "qwen3_5": (_DELTA, _QWEN_VISION),
    "qwen3_5_moe": (_DELTA_MOE, _QWEN_VISION),
    "qwen3_vl": (_QWEN_VL, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        _QWEN_VL | FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 12},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "mistral3": ({"model_type": "mistral"}, _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}),
    "llama4": (
        SLOW_FAMILIES["llama4_text"][0],
        _VISION | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


def save_tiny_model(folder, family="qwen3", dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        config = AutoConfig.for_model(family, text_config=_COMMON | text | changes, vision_config=dict(vision))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        own = (FAMILIES | HYBRID_FAMILIES).get(family) or SLOW_FAMILIES.get(family, [{}])[0]
        fields = _COMMON | own | changes
        if family in ("gpt2", "bloom"):
            unknown = ("head_dim", "num_key_value_heads", "intermediate_size")
            fields = {k: v for k, v in fields.items() if k not in unknown}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start alike everywhere, which would hide a mix-up
                parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.1 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(folder)
    return folder


def chats_with_new_tokens(folder):
    """Returns the settings for chats in a template of their own."""
    (folder / "own.jinja").write_text(OWN_TEMPLATE)
    return {"data.chat_template": folder / "own.jinja", "data.train_path": SAMPLE / "train.jsonl"}


def edit_json(path, drop=(), **changes):
    fields = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(fields | changes, indent=1))


def in_old_form(folder, theta=1e5):
    """Rewrites a tiny model's config and tokenizer as transformers 4 stored them."""
    dtype = json.loads((folder / "config.json").read_text())["dtype"]
    old = {"rope_theta": theta, "rope_scaling": None, "torch_dtype": dtype, "transformers_version": "4.42.3"}
    edit_json(folder / "config.json", drop=("rope_parameters", "dtype"), **old)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(SAMPLE / name, folder / name)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={token.pop("id"): token for token in added})
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def stored_weights(folder):
    return {key: x.clone() for path in folder.glob("model*.safetensors") for key, x in load_file(path).items()}


def store_weights(folder, tensors, shards=1):
    """Replaces a model's weights. Several shards take the tensors in turn, so that each block spans them all."""
    (folder / "model.safetensors").unlink()
    names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    weight_map = {key: names[number % shards] for number, key in enumerate(sorted(tensors))}
    for name in names:
        own = {key: x.contiguous() for key, x in tensors.items() if weight_map[key] == name}
        save_file(own, folder / name, metadata={"format": "pt"})
    if shards > 1:
        index = {"metadata": {"total_size": sum(x.nbytes for x in tensors.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def differing_files(first, second):
    """The card is left out, since a source has another or none."""
    first, second = files_of(first), files_of(second)
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)} - {"README.md"}


def load_plain(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.arange(5, 45)[None]).logits
