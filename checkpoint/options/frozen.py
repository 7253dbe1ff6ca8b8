"""Exports of a model that didn't train in full: a LoRA run's adapter, and the tensors that come from the source.

Those are the frozen weights, and what training never uses, such as towers.
"""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.checkpoint.edges.assets import ADAPTER_CONFIG, Source
from isotrain.checkpoint.edges.export import Layout, Trained, converted, new_folder
from isotrain.checkpoint.edges.files import Entry, is_finite
from isotrain.common.errors import UserError
from isotrain.common.hub_models import is_settings_file
from isotrain.common.user_code import is_same, locate
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import HFConfig, is_classifier, load_hf_config, vocab_size
from isotrain.modeling.edges.meta_model import (
    ADAPTER,
    PEFT_PREFIX,
    ROWS,
    HFModel,
    build_meta_model,
    is_adapter,
    peft_name,
    plain_copy,
    stored_tensors,
    tied_names,
)
from isotrain.modeling.edges.weights import (
    Loader,
    StoredKeys,
    fingerprint_model,
    grow_embedding,
    is_leftover,
    open_weights,
    starting_weights,
)
from isotrain.modeling.options import multimodal
from isotrain.modeling.options.lora import exclude_parts, load_settings, rename_layers, trained_rows

log = logging.getLogger(__name__)


def dropped_keys(lm: HFModel, config: ModelConfig, keys: Iterable[str]) -> list[str]:
    """Returns those of the source's keys that its own model loads, and that overrides or a new head have taken out."""
    if unused := StoredKeys(plain_copy(lm), keys).unused:
        with suppress(UserError):  # it may not build without the overrides
            hf_config = load_hf_config(dataclasses.replace(config, model_config={}))
            own_model = build_meta_model(hf_config, config.trust_remote_code, is_classifier(hf_config))
            return sorted(set(unused) - set(StoredKeys(own_model, unused).unused))
    return []


def check_source(trained: Trained) -> None:
    """Makes sure that the source is still the model that the run began from. That may read gigabytes."""
    config = trained.config
    if trained.is_source_checked or not (config.model_path or config.lora.adapter_path):  # or it comes from the seed
        return
    remedy = "Name that model's place in --model-path of `isotrain export`."
    try:
        trained.is_source_checked = is_same(fingerprint_model(config), trained.fingerprints["model"])
    except (UserError, OSError):
        raise UserError(f"What didn't train is in {config.source}, which can't be read. {remedy}") from None
    if not trained.is_source_checked:
        raise UserError(f"{config.source} is not the model that was adapted. {remedy}")


def frozen_weights(trained: Trained, names: list[str]) -> dict[str, Loader]:
    """Returns a loader for each. A random model's buffer keeps the value that it was built with."""
    check_source(trained)
    loaders, built = starting_weights(trained.lm, trained.config, names, trained.seed), stored_tensors(trained.lm)
    return {name: loaders.get(name, partial(built.get, name)) for name in names}


def carry(layout: Layout, trained: Trained, may_leave_out: bool) -> Iterator[tuple[str, Tensor]]:
    """Settles the carried tensors' entries in the `layout` at once, and returns the tensors one by one."""
    try:
        check_source(trained)
    except UserError as error:
        needed = [key for key in layout.carried if not is_leftover(key)]
        lacking = f"{len(layout.carried)} tensor(s) that training never used, such as {min(needed or layout.carried)}"
        if needed and not may_leave_out:
            raise UserError(f"{error} If it is lost, --without-source leaves out {lacking}.") from None
        log.warning(f"The export goes without {lacking}. {error}")
        for key in layout.carried:
            del layout.entries[key]
        return iter(())

    # A layer for multi-token prediction may have its own embedding and head, which grow with the model's.
    embedding = layout.plain.get_input_embeddings().weight
    name = next(name for name, parameter in layout.plain.named_parameters() if parameter is embedding)
    shapes = [layout.stored[key].shape for key in layout.keys_by_name.get(name, [])]
    for key in layout.carried:
        entry = layout.entries[key]
        if entry.shape in shapes and ("embed" in key or "head" in key):
            layout.entries[key] = entry._replace(shape=(vocab_size(layout.plain.config), *entry.shape[1:]))
    stored = open_weights(trained.config.source)

    def read(key: str) -> Tensor:
        tensor, (_, dtype, shape) = stored[key][...], layout.entries[key]
        if tensor.shape != shape:
            tensor = grow_embedding(tensor, shape[0], trained.seed, key)
        may_overflow = tensor.dtype != dtype and is_finite(tensor.float())  # a stored mask may hold infinities
        return converted(key, tensor, dtype) if may_overflow else tensor.to(dtype)

    return ((key, read(key)) for key in layout.carried)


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
        log.info(f"The adapter will be for the whole model, {type(whole).__name__}.")
        if isinstance(settings.target_modules, str):  # a pattern can't be renamed, so its matches take its place
            adapted = {path: layer for path, layer in lm.named_modules() if hasattr(layer, "lora_A")}
            settings.target_modules = {path for path, layer in adapted.items() if not hasattr(layer, "parameter_name")}
        source.adapter_prefixes = multimodal.prefixes_in_whole(lm, whole)
        rename_layers(settings, lambda name: multimodal.replace_prefix(name, source.adapter_prefixes))
        exclude_parts(settings, multimodal.other_parts(whole))
    return settings


def export_adapter(folder: Path, trained: Trained) -> None:
    """Writes what was trained, in fp32, under the names that peft gives it on the source's class."""
    lm, settings = trained.lm, trained.assets[ADAPTER_CONFIG]
    prefixes = {PEFT_PREFIX + old: PEFT_PREFIX + new for old, new in trained.source.adapter_prefixes.items()}
    small = {name: content for name, content in trained.small_files("peft").items() if not is_settings_file(name)}
    small[ADAPTER_CONFIG] = settings
    with multimodal.with_towers(lm):
        names = _adapter_names(lm, json.loads(settings)["modules_to_save"] or [])
        names = {multimodal.replace_prefix(peft_name(name), prefixes): first for name, first in names.items()}
        shapes = {key: tuple(lm.get_parameter(name).shape) for key, name in names.items()}
        entries = {key: Entry("adapter_model.safetensors", torch.float32, shape) for key, shape in shapes.items()}
        read = trained.reader(names.values())
        with new_folder(folder, small, entries, Source()) as write:
            for key, name in names.items():
                write(key, converted(key, read(name), torch.float32))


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
