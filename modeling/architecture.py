"""A transformers model's config, and the model built from it with no memory behind its parameters."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig

from isotrain.configs.errors import UserError, reason, suggestion
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig

log = logging.getLogger(__name__)

# transformers' models and configs get most of their attributes at run time.
HFModel = Any
HFConfig = Any


def load_architecture(config: ModelConfig, key: str | None = None) -> HFConfig:
    key = key or ("model.model_path" if config.model_path else "model.config_path")
    path = locate(config.source)
    if not os.path.exists(path) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        raise UserError(f"{key}: there is no folder {path}. Name a model's folder, or a hub model as owner/name.")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "config.json")):
        raise UserError(f"{key}: {path} has no config.json. {_what_to_name(path, key)}")
    try:
        stored, _ = PreTrainedConfig.get_config_dict(path)
        architecture = AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers and the hub raise a dozen kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{path} needs its own Python code. If you trust it, set model.trust_remote_code."
            ) from None
        raise UserError(f"{key}: can't load {path}: {reason(error)}. Check the name, and your access to it.") from None
    if config.model_config:
        architecture = _with_overrides(architecture, stored, config.model_config)
    if getattr(architecture, "quantization_config", None):
        raise UserError(f"{key}: {path} is quantised, and can't be trained. Name its bf16 version.")
    return architecture


def _what_to_name(path: str, key: str) -> str:
    if os.path.exists(os.path.join(path, "adapter_config.json")):
        if not key.startswith("model."):
            return "It is an adapter: name the merged model, which is beside it in a run's folder."
        return "It is an adapter: name its base model here, and the adapter in model.lora.adapter_path."
    if os.path.exists(os.path.join(path, "state.json")):
        return "It is a checkpoint: name it in train.checkpoint.load_path, or run `isotrain export` on it."
    return (
        f"Did you mean {os.path.join(path, 'model')}?" if os.path.isdir(f"{path}/model") else "Name a model's folder."
    )


def _with_overrides(architecture: HFConfig, stored: dict[str, Any], overrides: dict[str, Any]) -> HFConfig:
    """Build the config again, so that the fields derived from an overridden one follow it."""
    fields, known = copy.deepcopy(stored), architecture.to_dict()
    for name, value in overrides.items():
        *parents, last = [architecture.attribute_map.get(part, part) for part in name.split(".")]
        target, siblings = fields, known
        for parent in parents:
            if not isinstance(siblings := siblings.get(parent) or {}, dict):
                raise UserError(f"model.model_config: {parent} is a single value, so there is no {name}.")
            target[parent] = target = {**siblings, **(target.get(parent) or {})}
        if last not in siblings and "rope" not in "".join(parents):
            hint = suggestion(last, siblings) or " See its config.json."
            raise UserError(f"model.model_config: a {architecture.model_type} config has no field {name}.{hint}")
        target[last] = value
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and fields.get("layer_types"):
        fields["layer_types"] = (fields["layer_types"] * 1000)[: int(overrides["num_hidden_layers"])]
    try:
        changed = type(architecture).from_dict(fields)
    except Exception as error:
        raise UserError(f"model.model_config is not valid: {' '.join(str(error).split())[:300]}") from None
    changed.name_or_path = architecture.name_or_path
    return changed


def describe_architecture(config: ModelConfig) -> str:
    """The config as stored, which unlike the loaded one doesn't change with the version of transformers."""
    stored, _ = PreTrainedConfig.get_config_dict(locate(config.source))
    fields = {name: value for name, value in stored.items() if name[0] != "_" and name != "transformers_version"}
    return json.dumps(fields, sort_keys=True)


def vocab_size(architecture: HFConfig) -> int:
    return int(getattr(architecture.get_text_config(), "vocab_size", 0))


def layer_values(architecture: HFConfig, name: str) -> list[Any]:
    """A field for each layer, or just once if they all have the same config. Read whole, one that differs raises."""
    text = architecture.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return [getattr(layer, name, None) for layer in layers]


def check_length(architecture: HFConfig, max_seq_len: int) -> None:
    text = architecture.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit and 0 < limit < max_seq_len:
        message = f"data.max_seq_len is {max_seq_len}, but the model was made for {limit} positions"
        if not getattr(text, "rope_parameters", None):
            raise UserError(f"{message}. Lower it to {limit}.")
        log.warning(f"{message}. To extend it, raise model.model_config.max_position_embeddings.")


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters go to the meta device, but buffers stay real: no checkpoint holds rotary tables."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def build_skeleton(architecture: HFConfig, trust_remote_code: bool, scores: bool = False) -> HFModel:
    """The causal language model, or with `scores` the classifier, in fp32 on the meta device."""
    kind: Any = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
    try:
        with meta_parameters():
            model = kind.from_config(
                copy.deepcopy(architecture), dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except (ValueError, ImportError, AssertionError, TypeError) as error:
        what = "a reward model" if scores else "a causal language model"
        raise UserError(f"Can't build {architecture.model_type} as {what}: {reason(error)}.") from None
    return model


def find_blocks(model: HFModel) -> list[nn.Module]:
    """The repeated layers, which are the units of sharding, recomputation and compilation."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(x.numel() for x in stack.parameters()), default=[]))


def units_of(model: HFModel, names: Iterable[str]) -> dict[str, str]:
    """For each tensor's name, the prefix of its block; or the name itself, outside the blocks."""
    paths = {module: path + "." for path, module in model.named_modules()}
    prefixes = [paths[block] for block in find_blocks(model)]
    return {name: next((prefix for prefix in prefixes if name.startswith(prefix)), name) for name in names}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name; tied ones once."""
    parameters, persistent = dict(model.named_parameters()), model.state_dict().keys()
    return parameters | {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied parameter, with its first."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in names if name != first[id(parameter)]}


def allocate(model: nn.Module, device: torch.device, offload: bool = False) -> None:
    """Give meta parameters memory. `to_empty` alone would wipe the buffers and untie the weights."""
    buffers, ties = dict(model.named_buffers(remove_duplicate=False)), tied_names(model)
    model.to_empty(device="cpu" if offload else device)
    for name, buffer in buffers.items():
        assign(model, name, buffer.to(device))
    for name, first in ties.items():
        assign(model, name, model.get_parameter(first))


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
