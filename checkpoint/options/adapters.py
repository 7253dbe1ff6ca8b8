"""A LoRA run's adapter, exported in peft's format."""

import copy
import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from isotrain.checkpoint.edges import export
from isotrain.checkpoint.edges.assets import ADAPTER_CONFIG, Source
from isotrain.checkpoint.edges.files import Entry
from isotrain.common.errors import UserError
from isotrain.common.hub_models import is_settings_file
from isotrain.common.paths import locate
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import HFModel, tied_names
from isotrain.modeling.edges.names import ADAPTER, PEFT_PREFIX, ROWS, is_adapter, peft_name
from isotrain.modeling.options import multimodal
from isotrain.modeling.options.adapter_files import load_settings, rename_layers
from isotrain.modeling.options.lora import exclude_parts
from isotrain.modeling.options.token_rows import trained_rows

log = logging.getLogger(__name__)


def check_not_merged(config: ModelConfig) -> None:
    """Refuses to put a run's adapter on that run's merged model."""
    adapter, model = (Path(os.path.realpath(locate(x))) for x in (config.lora.adapter_path or "", config.source))
    if (adapter.parent / "run.json").exists() and model == adapter.parent / "model":
        raise UserError(
            f"{config.source} has {config.lora.adapter_path} merged in, so it would apply twice. Name the adapter's "
            "base model in model.model_path, or leave model.lora.adapter_path out."
        )


def adapter_settings(lm: HFModel, hf_config: HFConfig, config: ModelConfig, source: Source) -> Any:
    """Returns the settings with which peft loads the exported adapter on a model with `hf_config`."""
    settings = copy.deepcopy(lm.peft_config[ADAPTER])
    settings.base_model_name_or_path = config.model_path
    if config.revision:
        from isotrain.common.options.hub_models import resolve_model

        settings.revision = resolve_model(config.source).commit
    settings.inference_mode = True
    settings.trainable_token_indices = trained_rows(lm) or None
    stored = config.lora.adapter_path and load_settings(config.lora.adapter_path).modules_to_save
    in_full = [name for name in stored or () if name not in ("score", "classifier")]
    settings.modules_to_save = [*in_full, "score"] if hasattr(lm, "score") else in_full or None

    is_text_model_alone = type(lm.config) is not type(hf_config) and hf_config.architectures != [type(lm).__name__]
    if is_text_model_alone and (whole := multimodal.build_whole_model(hf_config)):
        log.info(f"The adapter will be for {type(whole).__name__}: load its base with AutoModelForImageTextToText.")
        if isinstance(settings.target_modules, str):  # a pattern can't be renamed, so its matches take its place
            adapted = {path: layer for path, layer in lm.named_modules() if hasattr(layer, "lora_A")}
            settings.target_modules = {path for path, layer in adapted.items() if not hasattr(layer, "parameter_name")}
        source.adapter_prefixes = multimodal.prefixes_in_whole(lm, whole)
        rename_layers(settings, lambda name: multimodal.replace_prefix(name, source.adapter_prefixes))
        exclude_parts(settings, multimodal.other_parts(whole))
    return settings


def export_adapter(folder: Path, trained: export.Trained) -> None:
    """Writes what was trained, in fp32, under the names that peft gives it on the source's class."""
    lm, settings = trained.lm, trained.assets[ADAPTER_CONFIG]
    prefixes = Source.from_assets(trained.assets).adapter_prefixes
    prefixes = {PEFT_PREFIX + old: PEFT_PREFIX + new for old, new in prefixes.items()}
    small = {name: content for name, content in trained.small_files("peft").items() if not is_settings_file(name)}
    small[ADAPTER_CONFIG] = settings
    with multimodal.with_towers(lm):
        names = _adapter_names(lm, json.loads(settings)["modules_to_save"] or [])
        names = {multimodal.replace_prefix(peft_name(name), prefixes): first for name, first in names.items()}
        shapes = {key: tuple(lm.get_parameter(name).shape) for key, name in names.items()}
        entries = {key: Entry("adapter_model.safetensors", torch.float32, shape) for key, shape in shapes.items()}
        read = trained.reader(names.values())
        with export.new_folder(folder, small, entries, Source(), trained.is_of_run) as write:
            for key, name in names.items():
                write(key, export.converted(key, read(name), torch.float32))


def _adapter_names(lm: HFModel, modules_to_save: list[str]) -> dict[str, str]:
    """Returns the names of what an adapter holds, each with the name to read it by, which differs for a tied one."""
    ties = tied_names(lm)
    names = {}
    for name, parameter in lm.named_parameters(remove_duplicate=False):
        if name.endswith(ROWS):
            belongs = name not in ties  # peft ties them again
        elif is_adapter(name):
            belongs = f".{ADAPTER}." in name  # not the frozen twin that serves as a reference
        else:
            belongs = parameter.requires_grad or any(f"{module}." in name for module in modules_to_save)
        if belongs:
            names[name] = ties.get(name, name)
    return names
