"""Finds a model's files, in a folder or on the hub, and names those that loaders read."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from isotrain.common.errors import UserError
from isotrain.common.user_code import locate

if TYPE_CHECKING:
    from isotrain.common.options.hub_models import HubModel

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|bpe\.codes|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(tokenizer|spiece|sentencepiece|tiktoken)[^/]*\.model(\.v\d+)?|[^/]+\.(tiktoken|spm)"
)
_SETTINGS = re.compile(r"(adapter_|generation_|(video_)?(pre)?processor_)?config\.json")
_LICENCE = re.compile(r"(\w+[_-])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([_-][\w-]+)?(\.(md|txt|pdf))?")

pinned: dict[tuple[str, str], "HubModel"] = {}  # by name and revision, for as long as a run is open


def is_hub_name(path: str) -> bool:
    if (path, revision_of(path)) in pinned:  # even if a folder of that name has appeared since
        return True
    return bool(_NAME.fullmatch(path)) and not os.path.exists(locate(path))


def revision_of(name: str) -> str:
    """A name in a config with `model.revision` carries that along."""
    return getattr(name, "revision", "main")


def _on_hub(path: str, key: str = "model") -> "HubModel | None":
    if not is_hub_name(path):
        return None
    from isotrain.common.options.hub_models import resolve_model

    return resolve_model(path, key)


def model_folder(path: str, key: str = "model") -> str:
    """Returns a local path as it is, and for a hub model a folder with its small files. Errors name `key`."""
    if model := _on_hub(path, key):
        return model.download_small_files(key)
    if hasattr(path, "revision"):
        raise UserError(f"model.revision is for a model on the hub, and {path} is a local path.")
    return locate(path)


def model_file(path: str, name: str) -> str | None:
    """Returns a file of a local folder or a hub model, or None if there is no such file."""
    if model := _on_hub(path):
        return model.download(name) if name in model.files else None
    file = os.path.join(locate(path), name)
    return file if os.path.isfile(file) else None


def list_model_files(path: str) -> list[str]:
    """Returns the names of the files in a local folder or a hub model, without downloading any."""
    if model := _on_hub(path):
        return model.files
    root = Path(locate(path))
    files = [*root.glob("*"), *root.glob("additional_chat_templates/*")]
    return [str(file.relative_to(root)) for file in files if file.is_file()]


def is_tokenizer_file(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_settings_file(name: str) -> bool:
    """Says whether a file is the model's config, its generation config, a processor's or an adapter's."""
    return bool(_SETTINGS.fullmatch(name))


def is_licence(name: str) -> bool:
    stem, dot, suffix = name.partition(".")
    return bool(_LICENCE.fullmatch(name) or _LICENCE.fullmatch(stem.upper() + dot + suffix))


def files_that_may_leave(names: Collection[str], read: Callable[[str], bytes]) -> dict[str, bytes]:
    """Reads the settings, the tokenizer and the licences, with the code that a config names and all that it imports."""
    files = {
        name: read(name) for name in names if is_settings_file(name) or is_tokenizer_file(name) or is_licence(name)
    }
    waiting = [content for name, content in files.items() if name.endswith("config.json")]
    while waiting:
        for in_auto_map, imported in re.findall(rb'["-](\w+)\.[A-Z]\w*"|from \.(?: import )?(\w+)', waiting.pop()):
            name = (in_auto_map or imported).decode() + ".py"
            if name in names and name not in files:
                files[name] = read(name)
                waiting.append(files[name])
    return files
