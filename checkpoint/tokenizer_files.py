"""An export's tokenizer: the files that it was loaded from, with only what training changed written in."""

import copy
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from isotrain.checkpoint.config_files import Fields, json_file
from isotrain.checkpoint.tensor_files import place_in
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import list_model_files
from isotrain.data.files.model_files import files_that_may_leave, is_tokenizer_file
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import HFConfig

log = logging.getLogger(__name__)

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
