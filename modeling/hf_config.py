"""A transformers model's config: loading it, overriding its fields, and reading them."""

import copy
import json
import logging
import os
import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import UserError, reason, suggestion
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig

log = logging.getLogger(__name__)

# transformers' configs get most of their attributes at run time.
HFConfig = Any


def load_hf_config(config: ModelConfig, key: str | None = None) -> HFConfig:
    key = key or ("model.model_path" if config.model_path else "model.config_path")
    path = locate(config.source)
    if not os.path.exists(path) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        raise UserError(f"{key}: there is no folder {path}. Name a model's folder, or a hub model as owner/name.")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "config.json")):
        raise UserError(f"{key}: {path} has no config.json. {_what_to_name(path, key)}")
    try:
        stored, _ = PreTrainedConfig.get_config_dict(path)
        hf_config = AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers and the hub raise a dozen kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{path} needs its own Python code. If you trust it, set model.trust_remote_code."
            ) from None
        raise UserError(f"{key}: can't load {path}: {reason(error)}. Check the name, and your access to it.") from None
    if config.model_config:
        hf_config = _with_overrides(hf_config, stored, config.model_config)
    if getattr(hf_config, "quantization_config", None):
        raise UserError(f"{key}: {path} is quantised, and can't be trained. Name its bf16 version.")
    return hf_config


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


def _with_overrides(hf_config: HFConfig, stored: dict[str, Any], overrides: dict[str, Any]) -> HFConfig:
    """Build the config again, so that the fields derived from an overridden one follow it."""
    fields, known = copy.deepcopy(stored), hf_config.to_dict()
    for name, value in overrides.items():
        *parents, last = [hf_config.attribute_map.get(part, part) for part in name.split(".")]
        target, siblings = fields, known
        for parent in parents:
            if not isinstance(siblings := siblings.get(parent) or {}, dict):
                raise UserError(f"model.model_config: {parent} is a single value, so there is no {name}.")
            target[parent] = target = {**siblings, **(target.get(parent) or {})}
        if last not in siblings and "rope" not in "".join(parents):
            hint = suggestion(last, siblings) or " See its config.json."
            raise UserError(f"model.model_config: a {hf_config.model_type} config has no field {name}.{hint}")
        target[last] = value
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and fields.get("layer_types"):
        fields["layer_types"] = (fields["layer_types"] * 1000)[: int(overrides["num_hidden_layers"])]
    try:
        changed = type(hf_config).from_dict(fields)
    except Exception as error:
        raise UserError(f"model.model_config is not valid: {' '.join(str(error).split())[:300]}") from None
    changed.name_or_path = hf_config.name_or_path
    return changed


def describe_hf_config(config: ModelConfig) -> str:
    """The config as stored, which unlike the loaded one doesn't change with the version of transformers."""
    stored, _ = PreTrainedConfig.get_config_dict(locate(config.source))
    fields = {name: value for name, value in stored.items() if name[0] != "_" and name != "transformers_version"}
    return json.dumps(fields, sort_keys=True)


@renamed_argument("architecture", "hf_config")
def vocab_size(hf_config: HFConfig) -> int:
    return int(getattr(hf_config.get_text_config(), "vocab_size", 0))


def layer_values(hf_config: HFConfig, name: str) -> list[Any]:
    """A field for each layer, or just once if they all have the same config. Read whole, one that differs raises."""
    text = hf_config.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return [getattr(layer, name, None) for layer in layers]


def check_length(hf_config: HFConfig, max_seq_len: int) -> None:
    text = hf_config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit and 0 < limit < max_seq_len:
        message = f"data.max_seq_len is {max_seq_len}, but the model was made for {limit} positions"
        if not getattr(text, "rope_parameters", None):
            raise UserError(f"{message}. Lower it to {limit}.")
        log.warning(f"{message}. To extend it, raise model.model_config.max_position_embeddings.")


load_architecture = load_hf_config  # the released name
