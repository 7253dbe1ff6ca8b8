"""For a run that changes its source's config or tokens: writes that into the source's files, in their own spelling."""

import copy
import json
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from isotrain.checkpoint.edges.assets import CONFIG, TOKENIZER, TOKENIZER_CONFIG, Fields, editing, json_file
from isotrain.checkpoint.edges.files import Files
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import HFModel

log = logging.getLogger(__name__)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
    for spelling in fields.keys() & {"dtype", "torch_dtype"} or ["torch_dtype" if is_old else "dtype"]:
        fields[spelling] = name


def with_dtype(content: bytes, dtype: torch.dtype) -> bytes:
    """Returns config.json with another type, which the configs of a model's parts may repeat."""
    fields = json.loads(content)
    for part in [fields, *fields.values()]:
        if part is fields or (isinstance(part, dict) and (part.get("dtype") or part.get("torch_dtype"))):
            _write_dtype(part, str(dtype).removeprefix("torch."))
    return content if fields == json.loads(content) else json_file(fields)


def write_text_config(assets: Files, lm: HFModel, hf_config: HFConfig) -> HFConfig:
    """Makes a multimodal model's files those of its text model, and returns the config of that."""
    trained = copy.deepcopy(lm.config)
    trained.architectures = [type(lm).__name__]
    trained.dtype = hf_config.dtype or hf_config.get_text_config().dtype
    for name in [name for name in assets if "processor" in name]:
        del assets[name]
    assets[CONFIG] = trained.to_json_string().encode()
    return trained


def with_defaults(tokenizer: Any, variables: dict[str, Any]) -> Any:
    """Returns the tokenizer with templates that take these values for the variables that a caller doesn't give."""
    if not tokenizer.chat_template:
        return tokenizer
    lines = ""
    for name, value in variables.items():
        given = "false" if name in tokenizer.special_tokens_map else f"{name} is defined and {name} is not none"
        lines += f"{{%- set {name} = {name} if {given} else {value!r} %}}\n"
    tokenizer, templates = copy.copy(tokenizer), tokenizer.chat_template
    if isinstance(templates, str):
        tokenizer.chat_template = lines + templates
    else:
        tokenizer.chat_template = {name: lines + template for name, template in templates.items()}
    return tokenizer


def _write_added_tokens(files: Files, tokenizer: Any, original: Any) -> None:
    """Up to three files list the added tokens, and each reader has its own favourite."""
    tokens = {}
    for number, token in sorted(tokenizer.added_tokens_decoder.items()):
        tokens[number] = {"content": token.content} | {flag: getattr(token, flag) for flag in _TOKEN_FLAGS}
    known = original.added_tokens_decoder
    changed = {number for number, token in tokenizer.added_tokens_decoder.items() if known.get(number) != token}

    with editing(files, TOKENIZER) as fields:
        # Tokens get their ids in turn, so those that only another file had must come before the new ones.
        listed = {token["id"]: token for token in fields.get("added_tokens", []) if token["id"] not in changed}
        fields["added_tokens"] = [listed.get(number) or {"id": number} | token for number, token in tokens.items()]
    with editing(files, TOKENIZER_CONFIG, creates=True) as fields:
        if "added_tokens_decoder" in fields or TOKENIZER not in files:
            fields["added_tokens_decoder"] = {str(number): token for number, token in tokens.items()}
    with editing(files, "added_tokens.json") as fields:
        fields |= {tokens[number]["content"]: number for number in sorted(changed - known.keys())}


def write_tokens(files: Files, tokenizer: Any, original: Any) -> None:
    """Writes the tokens that were added, and those that have taken on a role, such as `pad_token`."""
    if tokenizer.added_tokens_decoder != original.added_tokens_decoder:
        _write_added_tokens(files, tokenizer, original)
    before = original.special_tokens_map
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if before.get(role) != token}
    for name in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        with editing(files, name, creates=name == TOKENIZER_CONFIG) as fields:
            fields |= roles
