"""Names the files of a model's folder that loaders read. Only these and licences may go into an export."""

import re
from collections.abc import Callable, Collection

_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|bpe\.codes|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(tokenizer|spiece|sentencepiece|tiktoken)[^/]*\.model(\.v\d+)?|[^/]+\.(tiktoken|spm)"
)
_SETTINGS = re.compile(r"(adapter_|generation_|(video_)?(pre)?processor_)?config\.json")
_LICENCE = re.compile(r"(\w+[_-])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([_-][\w-]+)?(\.(md|txt|pdf))?")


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
