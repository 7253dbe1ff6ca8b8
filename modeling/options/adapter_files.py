"""Imports peft and bitsandbytes, reads a stored adapter, and fits it to the model that training holds."""

import copy
import importlib
import json
import logging
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from isotrain.common.errors import UserError, brief, import_extra, reason
from isotrain.common.hub_models import model_file, model_folder
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import HFModel, outer_layers
from isotrain.modeling.edges.names import PEFT_PREFIX, text_name

# These settings are known to work. Any other must be as in plain LoRA.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|target_(modules|parameters)|exclude_modules"
    r"|layers_to_transform|modules_to_save|ensure_weight_tying|trainable_token_indices|fan_in_fan_out|eva_config"
    r"|base_model_name_or_path|revision|task_type|inference_mode|auto_mapping|peft_version"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, change the base weights


def import_peft(needed_by: str = "model.lora.enable") -> ModuleType:
    with suppress(ImportError):  # peft would import it too, if it is installed
        _import_bitsandbytes_offline()
    return import_extra("peft", needed_by, "peft")


def import_bitsandbytes() -> ModuleType:
    with suppress(ImportError):  # which the next line reports
        _import_bitsandbytes_offline()
    return import_extra("bitsandbytes.functional", "model.lora.quantize", "bitsandbytes")


def _import_bitsandbytes_offline() -> None:
    """Hides the package `kernels` during the import.

    On a CPU with AVX-512's bf16, as on many GPU hosts, bitsandbytes asks the hub through it for an inference kernel
    that training never uses. Every rank would make that call.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that the kernel is missing
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def load_settings(path: str) -> Any:
    """Returns a stored adapter's settings, if it is plain LoRA."""
    peft = import_peft()
    try:
        folder = model_folder(path, "model.lora.adapter_path")
        stored = json.loads(Path(folder, "adapter_config.json").read_bytes())
        plain = peft.LoraConfig().to_dict()
        if stored.get("init_lora_weights") in _PLAIN_STARTS:
            del stored["init_lora_weights"]
        variants = [name for name in stored if stored[name] and stored[name] != plain.get(name)]
        variants = [f"{name} {brief(stored[name])}" for name in variants if not _KNOWN.fullmatch(name)]
        if not variants:
            return peft.PeftConfig.from_pretrained(folder)
    except (ValueError, OSError, TypeError, AttributeError) as error:
        raise UserError(
            f"model.lora.adapter_path: can't read the settings of {path}: {reason(error)}. Name an adapter's folder."
        ) from None
    raise UserError(
        f"model.lora.adapter_path: {path} is not plain LoRA ({', '.join(variants)}). "
        "Merge it into its base model, and name that in model.model_path."
    )


def stored_shapes(path: str) -> dict[str, list[int]]:
    """Returns the shapes in an adapter's file by `text_name`. A faulty file is reported when the weights load."""
    with suppress(OSError, SafetensorError):
        file = model_file(path, "adapter_model.safetensors")
        if file:
            handle = safe_open(file, "pt")
            return {text_name(key): handle.get_slice(key).get_shape() for key in handle.keys()}  # noqa: SIM118
    return {}


def embedding_rows(path: str, lm: HFModel) -> int:
    """Returns the rows of the embedding or the head that an adapter holds in full, or 0 if it has neither."""
    shapes = stored_shapes(path)
    rows = 0
    for name in outer_layers(lm):
        shape = shapes.get(f"{PEFT_PREFIX}{text_name(name)}.weight", [0])
        rows = max(rows, shape[0])
    return rows


def unties_embeddings(path: str, lm: HFModel) -> bool:
    """peft gives each of `modules_to_save` a copy of its own, so a tied embedding and head train apart."""
    settings = load_settings(path)
    if getattr(settings, "ensure_weight_tying", False):
        return False
    return any(name.endswith(tuple(settings.modules_to_save or ())) for name in outer_layers(lm))


def adapted_config(hf_config: HFConfig, lm: HFModel, path: str) -> HFConfig:
    """Returns a copy of the config, with its embedding and head untied if the adapter holds them apart."""
    hf_config = copy.deepcopy(hf_config)
    if unties_embeddings(path, lm):
        for part in (hf_config, hf_config.get_text_config()):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
    return hf_config


def resolve_pattern(settings: Any, path: str, lm: HFModel) -> None:
    """Lists the layers that an adapter has, in place of a pattern that may be written for the whole model's names."""
    if not isinstance(settings.target_modules, str) or not _is_text_model_alone(lm):
        return
    if "language_model" not in settings.target_modules:
        return
    shapes = stored_shapes(path)
    layers = [name for name, module in lm.named_modules() if isinstance(module, nn.Linear)]
    settings.target_modules = {name for name in layers if f"{PEFT_PREFIX}{name}.lora_A.weight" in shapes}
    settings.exclude_modules = None


def fit_to_text_model(settings: Any, lm: HFModel) -> None:
    """Rewrites settings that name the whole multimodal model's layers, if `lm` is its text model alone."""
    if not _is_text_model_alone(lm):
        return
    in_a_pattern = re.escape("language_model.")
    rename_layers(settings, lambda name: text_name(name.replace(in_a_pattern, "")))
    if isinstance(settings.exclude_modules, str):
        settings.exclude_modules = settings.exclude_modules.replace(in_a_pattern, "")


def rename_layers(settings: Any, rename: Callable[[str], str]) -> None:
    """Applies a function to each name of a layer in an adapter's settings."""
    for field in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        names = getattr(settings, field)
        if isinstance(names, list | set):
            setattr(settings, field, type(names)(map(rename, names)))
    settings.rank_pattern = {rename(name): rank for name, rank in settings.rank_pattern.items()}
    settings.alpha_pattern = {rename(name): alpha for name, alpha in settings.alpha_pattern.items()}


def _is_text_model_alone(lm: HFModel) -> bool:
    return all(text_name(name) == name for name, _ in lm.named_parameters())
