"""Reads the overrides on a task script's command line, and writes its --help."""

import textwrap
from collections.abc import Iterator, Sequence

from isotrain.configs.errors import UserError, brief
from isotrain.configs.keys import Key, find_key, show
from isotrain.configs.mistakes import Mistakes


def read_overrides(argv: Sequence[str], keys: dict[str, Key], mistakes: Mistakes) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each `--a.b value`, `--a.b=value`, `a.b=value` and bare `--a.b`.

    OmegaConf's dot lists have only the third form, and read the value as YAML.
    """
    words = [word for word in argv if word != "--"]
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        if equals:
            yield name, value
        elif not word.startswith("--"):
            advice = "The recipe comes first, an override is `--a.b value`, a list is `[a,b]`, and a glob needs quotes."
            mistakes.add(UserError(f"Unexpected argument {brief(word)}. {advice}"))
            while words and not _starts_an_override(words[0], keys):  # the rest of what a glob matched
                words.pop(0)
        elif words and not _starts_an_override(words[0], keys):
            yield name, words.pop(0)
        elif name in keys and keys[name].type is not bool:
            mistakes.add(UserError(f"--{name} needs a value."))
        else:
            yield name, "true"


def _starts_an_override(word: str, keys: dict[str, Key]) -> bool:
    if word.startswith("--"):
        return True
    name, equals, _ = word.partition("=")
    return bool(equals) and find_key(name, keys) is not None


def help_text(keys: dict[str, Key]) -> str:
    lines = [
        "usage: SCRIPT RECIPE.yaml [--key value | --key=value | key=value]...",
        "",
        "A list is [a,b], null unsets a key, and a boolean flag alone means true.",
        "",
    ]
    indent = " " * 6
    for key in keys.values():
        default = "required" if key.required else f"default: {show(key.default)}"
        lines.append(f"  --{key.name}  ({default})")
        lines += textwrap.wrap(key.description, 100, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)
