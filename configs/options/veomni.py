"""Translates a recipe of VeOmni's as it loads."""

import glob
import logging
import math
import os
from pathlib import Path
from typing import Any

from isotrain.common.errors import Mistakes, UserError, brief
from isotrain.configs.keys import Key, find_key, members_of
from isotrain.configs.recipes import Layer, Setting, read_yaml

log = logging.getLogger(__name__)

_FSDP = "train.accelerator.fsdp_config."
# A name that ends in a dot is a whole section.
_RENAMED = {
    "train.train_architecture": "model.lora.enable",
    "model.lora_rank": "model.lora.rank",
    "model.lora_alpha": "model.lora.alpha",
    "model.lora_config.rank": "model.lora.rank",
    "model.lora_config.alpha": "model.lora.alpha",
    "model.lora_config.lora_modules": "model.lora.target_modules",
    "model.lora_config.lora_adapter": "model.lora.adapter_path",
    "model.chat_template": "data.chat_template",
    "train.dyn_bsz": "data.packing",
    f"{_FSDP}mixed_precision.enable": "train.precision",
    "train.enable_mixed_precision": "train.precision",
    "model.optimizer.": "train.optimizer.",
    "train.optimizer": "train.optimizer.type",
    "train.lr": "train.optimizer.lr",
    "train.lr_min": "train.optimizer.lr_min",
    "train.lr_decay_style": "train.optimizer.lr_decay_style",
    "train.lr_warmup_ratio": "train.optimizer.lr_warmup_ratio",
    "train.weight_decay": "train.optimizer.weight_decay",
    "train.max_grad_norm": "train.optimizer.max_grad_norm",
    "model.accelerator.gradient_checkpointing.": "train.gradient_checkpointing.",
    "train.enable_gradient_checkpointing": "train.gradient_checkpointing.enable",
    "model.accelerator.torch_compile.": "train.torch_compile.",
    "train.enable_compile": "train.torch_compile.enable",
    "model.accelerator.": "train.accelerator.",
    "train.data_parallel_mode": f"{_FSDP}fsdp_mode",
    f"{_FSDP}full_shard": f"{_FSDP}reshard_after_forward",
    "train.enable_full_shard": f"{_FSDP}reshard_after_forward",
    "train.enable_fsdp_offload": f"{_FSDP}offload",
    "train.data_parallel_replicate_size": "train.accelerator.dp_replicate_size",
    "train.ulysses_parallel_size": "train.accelerator.ulysses_size",
    "train.expert_parallel_size": "train.accelerator.ep_size",
    "train.output_dir": "train.checkpoint.output_dir",
    "train.save_steps": "train.checkpoint.save_steps",
    "train.save_hf_weights": "train.checkpoint.save_hf_weights",
    "train.load_checkpoint_path": "train.checkpoint.load_path",
    "train.use_wandb": "train.wandb.enable",
    "train.wandb_project": "train.wandb.project",
    "train.wandb_name": "train.wandb.name",
    "dpo_config.beta": "dpo.beta",
}
_VALUES = {  # ours for each of VeOmni's that differs
    "model.lora.enable": {"full": "false", "lora": "true"},
    "data.chat_template": {"default": "null"},
    "data.data_type": {"dpo": "auto"},
    "train.precision": {"true": "auto", "false": "fp32"},
    f"{_FSDP}fsdp_mode": {"fsdp1": "fsdp2"},
    "train.accelerator.dp_replicate_size": {"-1": "1"},
}
# These can't change the result, and are passed over.
_UNNEEDED = """
    model.ops_implementation. model.attn_implementation model.moe_implementation train.init_device
    train.accelerator.init_device data.dyn_bsz_buffer_size train.dyn_bsz_buffer_size train.dyn_bsz_runtime
    train.rmpad train.rmpad_with_pos_ids data.datasets_type data.dataloader. data.dataloader_type data.num_workers
    train.accelerator.dp_shard_size train.data_parallel_shard_size train.accelerator.fsdp_config.forward_prefetch
    train.accelerator.offload. train.accelerator.offload_config. train.enable_activation_offload
    train.empty_cache_steps train.gc_steps train.gradient_checkpointing.enable_reentrant train.checkpoint.manager
    train.checkpoint.save_epochs train.ckpt_manager train.save_epochs
    train.broadcast_model_weights_from_rank0 train.ep_sharded_stream_load
    train.optimizer.muon_ns_implementation train.optimizer.muon_expert_zero_comm dpo_config.refer_model_precision
""".split()  # noqa: SIM905
# These are passed over with a warning.
_DIFFERING = {
    "train.bsz_warmup_ratio": "the batch has its full size from the first step",
    "train.bsz_warmup_init_mbtoken": "the batch has its full size from the first step",
    "data.train_size": "an epoch is all of the data; to end after so many tokens, set train.max_tokens",
}
# These would change the result, unless they are empty or have the value here, which is what isotrain does.
_REFUSED = {
    "train.accelerator.tp_size": ("1", "there is no tensor parallelism"),
    "train.accelerator.pp_size": ("1", "there is no pipeline parallelism"),
    "train.tensor_parallel_size": ("1", "there is no tensor parallelism"),
    "train.pipeline_parallel_size": ("1", "there is no pipeline parallelism"),
    "train.accelerator.cp_size": ("1", "set train.accelerator.ulysses_size instead"),
    "train.context_parallel_size": ("1", "set train.accelerator.ulysses_size instead"),
    "train.optimizer.lr_start": ("0", "a warm-up starts at zero"),
    "train.lr_start": ("0", "a warm-up starts at zero"),
    "train.optimizer.no_decay_modules": ("", "only matrices get weight decay"),
    "train.optimizer.no_decay_params": ("", "only matrices get weight decay"),
    f"{_FSDP}mixed_precision.param_dtype": ("bfloat16", "set train.precision instead"),
    f"{_FSDP}mixed_precision.reduce_dtype": ("float32", "gradients are reduced in fp32"),
    f"{_FSDP}mixed_precision.": ("0", "set train.precision instead"),
    "model.lora_config.": ("false", "adapters are plain LoRA, on linear layers"),
    "model.lora_target_modules": ("", "set model.lora.enable, and its rank, alpha and target_modules"),
    "train.optimizer.muon_momentum": ("0.95", "Muon's momentum is 0.95"),
    "train.optimizer.muon_nesterov": ("true", "Muon's momentum is Nesterov's"),
    "train.optimizer.muon_ns_steps": ("5", "Muon takes five Newton-Schulz steps"),
    "train.optimizer.muon_adjust_lr_fn": ("match_rms_adamw", "Muon's updates have the size of AdamW's"),
    "dpo_config.loss_type": ("sigmoid", "set dpo.loss_type instead, whose ipo averages over tokens"),
    "dpo_config.label_smoothing": ("0", "only dpo.loss_type robust takes a dpo.label_smoothing"),
    "dpo_config.reference_free": ("false", "only dpo.loss_type simpo has no reference"),
}
# Muon and AdamW share these, so VeOmni's key for Muon must have the value of ours.
_SHARED = {
    "train.optimizer.muon_lr": "train.optimizer.lr",
    "train.optimizer.muon_weight_decay": "train.optimizer.weight_decay",
}
_KNOWN = {*_RENAMED, *_UNNEEDED, *_DIFFERING, *_REFUSED, *_SHARED}


def translate(layers: list[Layer], keys: dict[str, Key], mistakes: Mistakes) -> list[Layer]:
    """Returns the layers in our keys, and logs what it did. Names that aren't VeOmni's either stay as they are."""
    settings = [setting for layer in layers for setting in layer]
    if not any(_is_only_veomnis(setting, keys) for setting in settings):
        written = [setting.name for setting in settings if setting.recipe]
        if len({name.partition(".")[0] for name in written}) > 1 and not any(find_key(name, keys) for name in written):
            raise UserError(f"{settings[0].recipe} has none of isotrain's keys. docs/migrating.md has other trainers'.")
        return layers

    translated: list[Layer] = []
    changes = []
    without_equivalent = {}
    for layer in layers:
        own_names = {setting.name for setting in layer}
        translated.append([])
        for setting in layer:
            name, typed = _our_name(setting.name, keys), setting.typed
            if name != setting.name and name in own_names:  # in one layer, our key wins
                changes.append(f"{name} in place of {setting.name}")
            elif find_key(name, keys):
                typed = _VALUES.get(name, {}).get(str(typed).lower(), typed)
                translated[-1].append(setting._replace(name=name, typed=typed))
                if (name, typed) != setting[:2]:
                    changes.append(f"{setting.name} as {name}" + f" {typed}" * (typed != setting.typed))
            elif _find_entry(name):
                without_equivalent[name] = setting
            else:
                translated[-1].append(setting)
        if any(setting.name.startswith("model.lora_config.") and setting.typed for setting in layer):
            translated[-1].insert(0, Setting("model.lora.enable", "true"))
    if changes:
        log.info(f"Read from VeOmni's keys: {'; '.join(dict.fromkeys(changes))}.")
    ours = {name: keys[name].default for name in _SHARED.values()}
    ours |= {setting.name: setting.typed for layer in translated for setting in layer}
    _pass_over(without_equivalent, ours, mistakes)
    return translated


def _pass_over(settings: dict[str, Setting], ours: dict[str, Any], mistakes: Mistakes) -> None:
    """Accounts for the keys that have no equivalent. `ours` is what was typed for our keys."""
    unneeded, differences = [], []
    for name, setting in settings.items():
        entry = _find_entry(name) or ""
        idle, cause = _REFUSED.get(entry, ("0", ""))
        if entry in _SHARED:
            idle, cause = ours[_SHARED[entry]], f"Muon takes {_SHARED[entry]}, as AdamW does"
        if entry in _UNNEEDED or not setting.typed or _is_same(setting.typed, idle):
            unneeded.append(setting.name)
        elif entry in _DIFFERING:
            differences.append(f"Without {setting.name}, {_DIFFERING[entry]}.")
        else:
            mistakes.append(f"{setting.name} is {brief(setting.typed)}, which isotrain can't follow: {cause}.")
    if unneeded:
        log.info(f"Passed over, since they can't change the result: {', '.join(unneeded)}.")
    if differences:
        log.warning(f"This run differs from VeOmni's. {' '.join(differences)}")


def _is_same(typed: Any, other: Any) -> bool:
    try:
        return float(typed) == float(other)
    except (TypeError, ValueError):
        return str(typed).lower() == str(other).lower()


def _is_only_veomnis(setting: Setting, keys: dict[str, Key]) -> bool:
    """Some of VeOmni's older keys, such as train.lr, are also what a slip in a recipe of ours looks like."""
    name, entry = setting.name, _find_entry(setting.name)
    if entry is None or find_key(name, keys) or members_of(name, keys):
        return (name, setting.typed) == (f"{_FSDP}fsdp_mode", "fsdp1")
    is_misplaced = entry.count(".") == 1 and _RENAMED.get(entry, "").endswith("." + name.rpartition(".")[2])
    return not is_misplaced


def _our_name(name: str, keys: dict[str, Key]) -> str:
    """Follows a key of VeOmni's through its renamings, which may end at a name that has no equivalent."""
    while not find_key(name, keys) and (entry := _find_entry(name)) in _RENAMED:
        name = _RENAMED[entry] + name.removeprefix(entry)
    return name


def _find_entry(name: str) -> str | None:
    """Returns a key of VeOmni's if the tables have it, or else the innermost section that holds it."""
    parts = name.split(".")
    sections = [".".join(parts[:length]) + "." for length in range(len(parts), 0, -1)]
    return next((candidate for candidate in [name, *sections] if candidate in _KNOWN), None)


def expand_sources(entry: str, values: dict[str, Any], mistakes: Mistakes) -> dict[str, Any]:
    """Reads VeOmni's two ways to name several sources in one entry: with commas, or in a YAML file with weights."""
    if not entry.lower().endswith((".yaml", ".yml")):
        is_list = not os.path.exists(entry) and all("://" in part or glob.glob(part) for part in entry.split(","))
        return {"data.train_path": entry.split(",")} if is_list else {}
    listing, _ = read_yaml(Path(entry).expanduser(), mistakes)
    try:
        (schedule,) = listing["schedule"]
        weights = [float(weight) for weight in schedule["weights"]]
        pairs = list(zip(listing["sources"], weights, strict=True))
        is_valid = all(isinstance(source, str) and 0 < weight < math.inf for source, weight in pairs)
    except (KeyError, TypeError, ValueError):
        is_valid = False
    if not is_valid or values.get("data.weights"):
        raise UserError(
            f"{entry} must list VeOmni's sources, with one schedule that has a weight above 0 for each. Or list "
            "them in data.train_path, with data.weights."
        )
    weights_by = values.get("data.weights_by", "tokens" if listing.get("level") == "token" else "rows")
    sources = [str(source) for source, _ in pairs]
    return {"data.train_path": sources, "data.weights": weights, "data.weights_by": weights_by}
