"""An export's config and generation config: the source's own files, with only what training changed written in."""

import copy
import json
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import model_folder
from isotrain.modeling.hf_config import TOKEN_IDS, HFConfig

log = logging.getLogger(__name__)

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_DTYPE_FIELDS = ("dtype", "torch_dtype")

Fields = dict[str, Any]


def json_file(fields: Fields) -> bytes:
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


def config_file(stored: bytes, trained: HFConfig) -> bytes:
    """Returns a config.json that loads as `trained`, and departs from the `stored` one as little as it can."""
    wanted = _fields_of(trained)
    before = _load(stored, trained)
    if before == wanted:
        return stored
    for in_old_spelling in (True, False):
        fields = json.loads(stored)
        _write_changes(fields, before, wanted, trained, in_old_spelling)
        # A field that the file lacks may be derived from one that has changed, and then has to be pinned.
        _write_changes(fields, _load(json_file(fields), trained), wanted, trained, in_old_spelling)
        if _load(json_file(fields), trained) == wanted:
            return json_file(fields)
    log.warning("The source's config.json can't express this model, so the export has one in transformers 5's form.")
    text: str = trained.to_json_string()
    return text.encode()


def _load(content: bytes, like: HFConfig) -> Fields:
    """Returns all the fields that transformers makes of a file, or none if it refuses the file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(content)
        with suppress(Exception):  # its validators raise several kinds
            return _fields_of(type(like).from_pretrained(folder))
    return {}


def _fields_of(hf_config: HFConfig) -> Fields:
    def lasting(fields: Fields) -> Fields:
        return {name: value for name, value in fields.items() if name not in ("_name_or_path", "transformers_version")}

    fields: Fields = json.loads(hf_config.to_json_string(use_diff=False), object_hook=lasting)
    return fields


def _write_changes(fields: Fields, before: Fields, after: Fields, hf_config: HFConfig, in_old_spelling: bool) -> None:
    """Writes into a file's `fields` each loaded field that differs between `before` and `after`."""
    for name in before.keys() - after.keys():
        fields.pop(name, None)
    for name, value in after.items():
        if name in before and before[name] == value:
            continue
        if name in hf_config.sub_configs and value and isinstance(fields.get(name), dict):
            _write_changes(fields[name], before.get(name) or {}, value, getattr(hf_config, name), in_old_spelling)
        elif name == "rope_parameters" and name not in fields and in_old_spelling and value:
            _write_old_rope(fields, before.get(name) or {}, value)
        elif name == "dtype":
            _write_dtype(fields, value)
        else:
            spellings = [name, *(alias for alias, target in hf_config.attribute_map.items() if target == name)]
            for spelling in [spelling for spelling in spellings if spelling in fields] or [name]:
                fields[spelling] = value
            if name == "id2label" and "num_labels" in fields:
                fields["num_labels"] = len(value)


def _write_old_rope(fields: Fields, before: Fields, after: Fields) -> None:
    """transformers 4 passes over `rope_parameters`, and reads `rope_theta` and `rope_scaling`."""
    if "full_attention" in after:  # they differ by the kind of layer, as in Gemma 3
        local_theta = after.get("sliding_attention", {}).get("rope_theta")
        if local_theta != before.get("sliding_attention", {}).get("rope_theta"):
            fields["rope_local_base_freq"] = local_theta
        before, after = before.get("full_attention", {}), after["full_attention"]
    before, after = dict(before), dict(after)
    for name in ("rope_theta", "partial_rotary_factor"):
        value = after.pop(name, None)
        if value != before.pop(name, None):
            fields[name] = value
    if after != before:
        fields["rope_scaling"] = None if after == {"rope_type": "default"} else after


def _write_dtype(fields: Fields, name: str) -> None:
    is_old = str(fields.get("transformers_version")).startswith("4.")
    present = [field for field in _DTYPE_FIELDS if field in fields]
    for field in present or ["torch_dtype" if is_old else "dtype"]:
        fields[field] = name


def stated_dtype(content: bytes) -> torch.dtype:
    """Returns the type that a config.json names."""
    fields = json.loads(content)
    dtype: torch.dtype = getattr(torch, fields.get("dtype") or fields.get("torch_dtype") or "float32")
    return dtype


def with_dtype(content: bytes, dtype: torch.dtype) -> bytes:
    """Returns config.json with another type, which the configs of a model's parts may repeat."""
    name = str(dtype).removeprefix("torch.")
    fields = json.loads(content)
    _write_dtype(fields, name)
    for part in fields.values():
        if isinstance(part, dict) and any(map(part.get, _DTYPE_FIELDS)):
            _write_dtype(part, name)
    return content if fields == json.loads(content) else json_file(fields)


def stop_ids_of(config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> set[int]:
    """Returns every token that ends an answer: those of the starting model, and those that the data ends on."""
    return {*_stop_ids(_starting_settings(config, hf_config)), *taught}


def generation_file(stored: bytes | None, config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> bytes | None:
    """Returns the starting model's generation_config.json, made to stop at the `taught` tokens too."""
    settings = _starting_settings(config, hf_config)
    fields = json.loads(settings.to_json_string())
    with suppress(ValueError):
        fields = json.loads(stored or "")
    ids = {name: getattr(settings, name) for name in TOKEN_IDS}
    new_ids = [token for token in dict.fromkeys(taught) if token not in _stop_ids(settings)]
    if new_ids:
        ids["eos_token_id"] = _stop_ids(settings) + new_ids
    changed = {name: value for name, value in ids.items() if fields.get(name) != value}
    fields.pop("_from_model_config", None)  # or loading would derive the settings from the config again
    return json_file(fields | changed) if changed else stored


def _starting_settings(config: ModelConfig, hf_config: HFConfig) -> Any:
    """Random weights have learned none of the ids in a stored file, which may be another tokenizer's."""
    derived = GenerationConfig.from_model_config(copy.deepcopy(hf_config))
    try:
        settings = GenerationConfig.from_pretrained(model_folder(config.source))
    except (OSError, ValueError):
        return derived
    for name in () if config.model_path else TOKEN_IDS:
        setattr(settings, name, getattr(derived, name))
    return settings


def _stop_ids(settings: Any) -> list[int]:
    if isinstance(settings.eos_token_id, int):
        return [settings.eos_token_id]
    return list(settings.eos_token_id or [])
