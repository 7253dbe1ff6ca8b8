"""Recipes from elsewhere. VeOmni's is translated as it loads. One of TRL's or axolotl's is refused."""

import glob
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotrain.common.errors import Mistakes, UserError, brief
from isotrain.configs.keys import Key, find_key, members_of
from isotrain.configs.recipes import Recipe, read_yaml

log = logging.getLogger(__name__)

Layer = list[tuple[str, Any]]

_FSDP = "train.accelerator.fsdp_config."
# A name that ends in a dot is a whole section.
_RENAMED = {
    "train.train_architecture": "model.lora.enable",
    "model.lora_rank": "model.lora.rank",
    "model.lora_alpha": "model.lora.alpha",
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
}
_VALUES = {  # ours for each of VeOmni's that differs
    "model.lora.enable": {"full": "false", "lora": "true"},
    "data.chat_template": {"default": "null"},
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
""".split()  # noqa: SIM905
# These are passed over with a warning.
_DIFFERING = {
    "train.bsz_warmup_ratio": "the batch has its full size from the first step",
    "train.bsz_warmup_init_mbtoken": "the batch has its full size from the first step",
    "data.train_size": "an epoch is all of the data; to end after so many tokens, set train.max_tokens",
}
# These would change the result.
_REFUSED = {
    "train.accelerator.tp_size": "there is no tensor or pipeline parallelism",
    "train.accelerator.pp_size": "there is no tensor or pipeline parallelism",
    "train.tensor_parallel_size": "there is no tensor or pipeline parallelism",
    "train.pipeline_parallel_size": "there is no tensor or pipeline parallelism",
    "train.accelerator.cp_size": "set train.accelerator.ulysses_size instead",
    "train.context_parallel_size": "set train.accelerator.ulysses_size instead",
    "train.optimizer.lr_start": "a warm-up starts at zero",
    "train.lr_start": "a warm-up starts at zero",
    "train.optimizer.no_decay_modules": "only matrices get weight decay",
    "train.optimizer.no_decay_params": "only matrices get weight decay",
    f"{_FSDP}mixed_precision.": "set train.precision instead; gradients are reduced in fp32",
    "model.lora_config.": "set model.lora.enable, and its rank, alpha and target_modules",
    "model.lora_target_modules": "set model.lora.enable, and its rank, alpha and target_modules",
}
_KNOWN = {*_RENAMED, *_UNNEEDED, *_DIFFERING, *_REFUSED}


def refuse_flat_recipe(recipe: Recipe, keys: dict[str, Key]) -> None:
    if {"model_name_or_path", "dataset_name", "base_model"} & (recipe.sections.keys() - keys.keys()):
        raise UserError(
            f"{recipe.path} is a recipe for TRL or axolotl. Start from configs/text/finetune.yaml: docs/migrating.md "
            "has isotrain's name for each of its keys."
        )


def expand_sources(values: dict[str, Any], mistakes: Mistakes) -> None:
    """Reads VeOmni's two ways to name several sources in one text: with commas, or in a YAML file with weights."""
    entry, *others = values.get("data.train_path") or [""]
    if others:
        return
    if entry.lower().endswith((".yaml", ".yml")):
        listing, _ = read_yaml(Path(entry).expanduser(), mistakes)
        try:
            (schedule,) = listing["schedule"]
            weights = [float(weight) for weight in schedule["weights"]]
            sources = [source for source, _ in zip(listing["sources"], weights, strict=True) if isinstance(source, str)]
        except (KeyError, TypeError, ValueError):
            weights, sources = [0], []
        if (
            not all(0 < weight < math.inf for weight in weights)
            or len(sources) != len(weights)
            or values.get("data.weights")
        ):
            raise UserError(
                f"{entry} must list VeOmni's sources, with one schedule that has a weight above 0 for each. Or list "
                "them in data.train_path, with data.weights."
            )
        values |= {"data.train_path": sources, "data.weights": weights}
        values.setdefault("data.weights_by", "tokens" if listing.get("level") == "token" else "rows")
    elif not os.path.exists(entry) and all("://" in part or glob.glob(part) for part in entry.split(",")):
        values["data.train_path"] = entry.split(",")


class VeOmniKeys:
    """Translates the layers of one config, and then says what it did."""

    def __init__(self, keys: dict[str, Key], mistakes: Mistakes) -> None:
        self.keys, self.mistakes = keys, mistakes
        self.is_veomnis = False  # whether any key so far could only be VeOmni's
        self.translated: list[str] = []
        self.unneeded: list[str] = []
        self.differences: dict[str, str] = {}  # by key

    def translate(self, settings: Iterable[tuple[str, Any]], users_own: Iterable[str]) -> Layer:
        """Returns a layer in our keys. Where it has both a key of ours and VeOmni's for the same, ours counts."""
        layer = list(settings)
        kept = tuple(f"{name}." for name in users_own)
        foreign = {name for name, _ in layer if not find_key(name, self.keys) and not f"{name}.".startswith(kept)}
        self.is_veomnis = self.is_veomnis or any(map(self._is_only_veomnis, foreign))

        own_names = {name for name, _ in layer} - foreign
        translated: Layer = []
        for name, typed in layer:
            ours: str | None = name
            if name in foreign and self.is_veomnis:
                ours = self._our_name(name, typed)
            if ours != name and ours in own_names:
                self.unneeded.append(name)
            elif ours:
                translated.append((ours, self._our_value(name, ours, typed)))
        return translated

    def _is_only_veomnis(self, name: str) -> bool:
        """Some of VeOmni's older keys, such as train.lr, are also what a slip in a recipe of ours looks like."""
        entry = _find_entry(name)
        if entry is None or members_of(name, self.keys):
            return False
        is_misplaced = _RENAMED.get(entry, "").endswith("." + name.rpartition(".")[2])
        return not is_misplaced

    def _our_name(self, name: str, typed: Any) -> str | None:
        """Returns None for a key that sets nothing, and the name itself if it isn't VeOmni's either."""
        current = name
        entry = _find_entry(current)
        while entry in _RENAMED and entry.endswith("."):  # a section that has moved
            current = _RENAMED[entry] + current.removeprefix(entry)
            if find_key(current, self.keys):
                return current
            entry = _find_entry(current)
        if entry is None:
            return name
        if entry in _RENAMED:
            return _RENAMED[entry]

        self.differences.pop(name, None)
        is_idle = typed == "1" if entry in _REFUSED and entry.endswith("_size") else typed in ("0", "0.0")
        if entry in _UNNEEDED or not typed or is_idle:
            self.unneeded.append(name)
        elif entry in _DIFFERING:
            self.differences[name] = _DIFFERING[entry]
        else:
            self.mistakes.add(UserError(f"{name} is {brief(typed)}, which isotrain can't follow: {_REFUSED[entry]}."))
        return None

    def _our_value(self, name: str, ours: str, typed: Any) -> Any:
        value = typed
        is_theirs = name != ours or self.is_veomnis or typed == "fsdp1"
        if is_theirs and ours in _VALUES and isinstance(typed, str):
            value = _VALUES[ours].get(typed.lower(), typed)
        if value != typed and name == ours:
            self.translated.append(f"{name} {typed} as {value}")
        elif value != typed:
            self.translated.append(f"{name} {typed} as {ours} {value}")
        elif name != ours:
            self.translated.append(f"{name} as {ours}")
        return value

    def report(self) -> None:
        if self.translated:
            log.info(f"Read from VeOmni's keys: {'; '.join(dict.fromkeys(self.translated))}.")
        if self.unneeded:
            log.info(f"Passed over, since they can't change the result: {', '.join(dict.fromkeys(self.unneeded))}.")
        if self.differences:
            notes = [f"Without {name}, {note}." for name, note in self.differences.items()]
            log.warning(f"This run differs from VeOmni's. {' '.join(notes)}")


def _find_entry(name: str) -> str | None:
    """Returns a key of VeOmni's if the tables have it, or else the innermost section that holds it."""
    parts = name.split(".")
    sections = [".".join(parts[:length]) + "." for length in range(len(parts), 0, -1)]
    return next((candidate for candidate in [name, *sections] if candidate in _KNOWN), None)
