"""An export's config, generation config and tokenizer: the source's own files, with only what changed written in."""

import copy
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from isotrain.checkpoint.edges.tensor_files import place_in
from isotrain.common.hub_models import files_that_may_leave, is_tokenizer_file, list_model_files, model_folder
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import TOKEN_IDS, HFConfig

log = logging.getLogger(__name__)

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_DTYPE_FIELDS = ("dtype", "torch_dtype")

Fields = dict[str, Any]

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = (
    " The Caf\u00e9's 1234.5\n\n\tcaf\u0065\u0301  x_y"  # tokenizers that normalise or split otherwise differ on it
)

Files = dict[str, bytes]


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


def with_defaults(tokenizer: Any, variables: dict[str, Any]) -> Any:
    """Returns the tokenizer with templates that take these values for the variables that a caller doesn't give."""
    if not variables or not tokenizer.chat_template:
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


def tokenizer_files(tokenizer: Any, config: ModelConfig, hf_config: HFConfig) -> Files:
    """Returns files from which `AutoTokenizer` loads `tokenizer` as it is now, in a folder with this model's config."""
    folder = Path(tokenizer.name_or_path).absolute()
    names = [name for name in list_model_files(str(folder)) if is_tokenizer_file(name) or name.endswith(".py")]
    files = files_that_may_leave(names, lambda name: (folder / name).read_bytes())

    original = load_tokenizer(config)
    if tokenizer.added_tokens_decoder != original.added_tokens_decoder:
        _write_added_tokens(files, tokenizer, original)
    _write_roles(files, tokenizer, original)
    if tokenizer.chat_template != original.chat_template:
        _write_template(files, tokenizer.chat_template)
    if type(tokenizer).__module__.startswith("transformers_modules"):  # its own code loads it, beside any model
        return files

    # transformers also goes by a model's type and its name on the hub, so the same files may load differently here.
    for candidate in (files, _as_generic(files, tokenizer)):
        if _loads_as(candidate, tokenizer, hf_config):
            return candidate
    log.warning(
        f"Beside a {hf_config.model_type} model, AutoTokenizer reads this tokenizer's files in another way than "
        "training does. Load the export's tokenizer with PreTrainedTokenizerFast."
    )
    return _as_generic(files, tokenizer)


@contextmanager
def _editing(files: Files, name: str, creates: bool = False) -> Iterator[Fields]:
    """Gives a JSON file's fields, and writes them back if they have changed. A missing file stays so by default."""
    before = json.loads(files.get(name, "{}"))
    fields = json.loads(files.get(name, "{}"))
    yield fields
    if fields != before and (creates or name in files):
        files[name] = json_file(fields)


def _write_added_tokens(files: Files, tokenizer: Any, original: Any) -> None:
    """Up to three files list the added tokens, and each reader has its own favourite."""
    tokens = {}
    for number, token in sorted(tokenizer.added_tokens_decoder.items()):
        tokens[number] = {"content": token.content} | {flag: getattr(token, flag) for flag in _TOKEN_FLAGS}
    known = original.added_tokens_decoder
    changed = {number for number, token in tokenizer.added_tokens_decoder.items() if known.get(number) != token}

    with _editing(files, _TOKENIZER) as fields:
        # Tokens get their ids in turn, so those that only another file had must come before the new ones.
        listed = {token["id"]: token for token in fields.get("added_tokens", []) if token["id"] not in changed}
        fields["added_tokens"] = [listed.get(number) or {"id": number} | token for number, token in tokens.items()]
    with _editing(files, _SETTINGS, creates=True) as fields:
        if "added_tokens_decoder" in fields or _TOKENIZER not in files:
            fields["added_tokens_decoder"] = {str(number): token for number, token in tokens.items()}
    with _editing(files, _ADDED_TOKENS) as fields:
        fields |= {tokens[number]["content"]: number for number in sorted(changed - known.keys())}


def _write_roles(files: Files, tokenizer: Any, original: Any) -> None:
    """Writes the special tokens that have taken on a role, such as `pad_token`."""
    before = original.special_tokens_map
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if before.get(role) != token}
    for name in (_SETTINGS, _SPECIAL_TOKENS):
        with _editing(files, name, creates=name == _SETTINGS) as fields:
            fields |= roles


def _write_template(files: Files, template: str | dict[str, str]) -> None:
    """Puts the template wherever the source has one. If it has none, that is where its transformers would look."""
    for name in [name for name in files if name.startswith("additional_chat_templates/")]:
        del files[name]
    if isinstance(template, dict):  # only files can hold several, and they take precedence
        for name, text in template.items():
            files[_TEMPLATE if name == "default" else f"additional_chat_templates/{name}.jinja"] = text.encode()
        return
    with _editing(files, _PROCESSOR_TEMPLATE) as fields:
        fields["chat_template"] = template
    with _editing(files, _SETTINGS) as fields:
        is_old = "added_tokens_decoder" in fields and _TEMPLATE not in files
        is_in_settings = is_old or "chat_template" in fields
        if is_in_settings:
            fields["chat_template"] = template
    if _TEMPLATE in files or not is_in_settings:
        files[_TEMPLATE] = template.encode()


def _as_generic(files: Files, tokenizer: Any) -> Files:
    """Spells the whole tokenizer out, for the class that takes tokenizer.json as it is in any version."""
    files = files | {_TOKENIZER: tokenizer.backend_tokenizer.to_str(pretty=True).encode()}
    with _editing(files, _SETTINGS, creates=True) as fields:
        fields |= tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
    return files


def _loads_as(files: Files, tokenizer: Any, hf_config: HFConfig) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            place_in(Path(folder), name).write_bytes(content)
        hf_config = copy.deepcopy(hf_config)
        hf_config.name_or_path = folder
        with suppress(Exception):  # transformers raises a dozen kinds
            loaded = AutoTokenizer.from_pretrained(folder, config=hf_config, trust_remote_code=False)
            return _behaviour(loaded) == _behaviour(tokenizer)
    return False


def _behaviour(tokenizer: Any) -> list[Any]:
    text = _PROBE + " a".join(sorted(tokenizer.get_added_vocab()))
    ids = tokenizer.encode(text, verbose=False)
    return [tokenizer.get_vocab(), ids, tokenizer.chat_template, tokenizer.eos_token_id]
