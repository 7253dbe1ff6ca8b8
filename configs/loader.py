"""Makes a checked config from a recipe and command-line overrides, and writes a config back as a recipe."""

import copy
import dataclasses
import logging
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import yaml

from isotrain.common.errors import Mistakes, SeveralMistakes, UserError, brief
from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.configs.keys import Key, find_key, instantiate, keys_of, map_leaves, show, tree_of
from isotrain.configs.layers import Layers, OtherTask
from isotrain.configs.options.tasks import TASKS
from isotrain.configs.options.veomni import expand_sources
from isotrain.configs.recipes import ADDED_KEYS, read_recipes
from isotrain.configs.references import escape
from isotrain.configs.schema import Config
from isotrain.configs.values import protect_text

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", bound=Config)


def load_config(schema: type[ConfigT], argv: Sequence[str]) -> ConfigT:
    """Reads `[RECIPE] [overrides]`: the schema's defaults, then the recipe's bases, the recipe, and the overrides."""
    return _load(schema, argv, skips_added_keys=False)


def load_tool_config(schema: type[ConfigT], argv: Sequence[str]) -> ConfigT:
    """Is `load_config` for the tools, which don't know a user's own class and so skip the recipe's `added_keys`."""
    return _load(schema, argv, skips_added_keys=True)


def load_any_config(argv: Sequence[str]) -> Config:
    """Loads a recipe for a tool, with the schema of the task whose section it has."""
    try:
        return load_tool_config(Config, argv)
    except OtherTask as error:
        return load_tool_config(TASKS[error.task], argv)
    except SeveralMistakes as several:
        for mistake in several.errors:
            if isinstance(mistake, OtherTask):
                return load_tool_config(TASKS[mistake.task], argv)
        raise


def _load(schema: type[ConfigT], argv: Sequence[str], skips_added_keys: bool) -> ConfigT:
    if "--help" in argv or "-h" in argv:
        if os.environ.get("RANK", "0") == "0":
            print(help_text(keys_of(schema)))
        raise SystemExit(0)
    if not argv:
        raise UserError("Name a recipe, such as configs/text/qwen3.yaml. --help lists the keys.")

    with Mistakes() as mistakes:
        layers = Layers(keys_of(schema), mistakes, skips_added_keys)
        path = locate(argv[0])
        starts_with_override = path.startswith("-") or "=" in path
        overrides = argv
        if os.path.isfile(path) or not starts_with_override:
            overrides = argv[1:]
            for recipe in read_recipes(Path(path), mistakes):
                layers.apply_recipe(recipe)
        layers.apply(read_overrides(overrides, layers.keys, mistakes))
        values = layers.values()
        expand_sources(values, mistakes)
        if not layers.other_task:  # whose recipe this task's checks would misjudge
            config: ConfigT = _build(schema, values, layers)
    config.recipe_path = path
    layers.veomni.report()
    _warn_of_switched_off(config, values, layers.keys)
    return config


def _warn_of_switched_off(config: Config, values: dict[str, Any], keys: dict[str, Key]) -> None:
    changed = [name for name, value in values.items() if value != keys[name].default]
    changed += [f"model.model_config.{field}" for field in config.model.model_config]
    for start, cause in config.switched_off().items():
        for name in changed:
            if name.startswith(start):
                log.warning(f"{name} does nothing here, since {cause}.")


def _build(schema: type, values: dict[str, Any], layers: Layers) -> Any:
    """Builds the config, and notes what its checks find. A key that the user failed to set is left at its default."""
    found = Mistakes()
    for error in layers.mistakes.errors:
        found.add(error)
    config = instantiate(tree_of(schema, values), found)
    for error in found.errors:
        if not any(_mentions(str(error), name) for name in layers.in_doubt):  # such a check saw the wrong value
            layers.mistakes.add(error)
    return config


def _mentions(message: str, name: str) -> bool:
    """Says whether a message's first sentence names a key, in full or by its last part beside a sibling."""
    section, _, last = name.rpartition(".")
    first_sentence = message.partition(". ")[0]
    return section in first_sentence and last in re.findall(r"\w+", first_sentence)


class _Dumper(yaml.SafeDumper):
    """Writes subclasses of `str` as text, since OmegaConf gives `???` back as one."""


_Dumper.add_multi_representer(str, _Dumper.represent_str)


def dump_config(config: Config, already_there: str = "") -> str:
    """Returns a recipe that repeats the run. It never asks to overwrite, so passing it back can't delete anything.

    A value with a secret is left to an environment variable, unless it is in the text that is `already_there`.
    """
    variables: dict[str, str] = {}  # by the value that each stands for

    def hide(value: Any) -> Any:
        if redact(value) == value or value in already_there:
            return value
        name = next((name for name in os.environ if os.environ[name] == value), f"HIDDEN_{len(variables) + 1}")
        return f"${{oc.env:{variables.setdefault(value, name)}}}"

    keys = keys_of(type(config))
    config = copy.deepcopy(config)
    for name, key in keys.items():
        fields = attrgetter(name)(config)
        if key.item_type is Any and fields:
            fields.update(map_leaves(protect_text, fields))
    sections = map_leaves(lambda value: hide(escape(value, keys)), dataclasses.asdict(config))
    sections["train"]["checkpoint"]["overwrite"] = False
    added_keys = _added_keys(type(config))
    if added_keys:
        sections[ADDED_KEYS] = added_keys
    notes = "".join(f"# {name} stands for {redact(value)!r}, with its secret.\n" for value, name in variables.items())
    return notes + yaml.dump(sections, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _added_keys(schema: type[Config]) -> list[str]:
    """Returns the keys that a user's class adds to the task's schema that it derives from."""
    stock_schema = next(base for base in schema.__mro__ if base in TASKS.values())
    stock_keys = keys_of(stock_schema)
    return [name for name in keys_of(schema) if name not in stock_keys]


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
