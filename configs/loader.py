"""Makes a checked config from a recipe and command-line overrides, and writes a config back as a recipe."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from isotrain.configs.command_line import help_text, read_overrides
from isotrain.configs.errors import UserError, suggestion
from isotrain.configs.keys import Key, find_key, keys_of, members_of, tree_of
from isotrain.configs.recipes import ADDED_KEYS, Recipe, flatten, read_recipes
from isotrain.configs.recipes import locate as locate  # the released name
from isotrain.configs.schema import TASKS, Config
from isotrain.configs.structured import get_value, instantiate, set_value
from isotrain.configs.values import convert, update_mapping

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", bound=Config)

# Each entry is two keys and the value that unsets them. Setting one unsets what an earlier layer gave the other.
_ALTERNATIVES = [
    ("model.model_path", "model.config_path", None),
    ("train.optimizer.lr_warmup_ratio", "train.optimizer.lr_warmup_steps", 0),
]


class OtherTask(UserError):
    """A key is in the section of another task."""

    def __init__(self, name: str, task: str) -> None:
        super().__init__(f"{name} belongs to another task. Run tasks/train_{task}.py, or remove it.")
        self.task = task


class UnknownKey(UserError):
    """A key is in no schema, so it is a typo or belongs to a user's own script."""

    def __init__(self, name: str, hint: str) -> None:
        super().__init__(f"Unknown key {name}.{hint}")
        self.name = name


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


def _load(schema: type[ConfigT], argv: Sequence[str], skips_added_keys: bool) -> ConfigT:
    if "--help" in argv or "-h" in argv:
        if os.environ.get("RANK", "0") == "0":
            print(help_text(keys_of(schema)))
        raise SystemExit(0)
    if not argv:
        raise UserError("Name a recipe, such as configs/text/qwen3.yaml. --help lists the keys.")

    layers = _Layers(schema, skips_added_keys)
    path = locate(argv[0])
    starts_with_override = path.startswith("-") or "=" in path
    overrides = argv
    if os.path.isfile(path) or not starts_with_override:
        overrides = argv[1:]
        for recipe in read_recipes(Path(path)):
            layers.apply_recipe(recipe)
    layers.apply(read_overrides(overrides, layers.keys))

    config: ConfigT = instantiate(layers.tree)
    for start, cause in config.switched_off().items():
        for name in layers.given:
            if name.startswith(start) and get_value(layers.tree, name) != layers.keys[name].default:
                log.warning(f"{name} does nothing here, since {cause}.")
    return config


class _Layers:
    """Lays recipes and overrides, one after another, over a schema's defaults.

    A layer goes in key by key, not through `OmegaConf.merge`, so that the first mistake is named in our own words.
    """

    def __init__(self, schema: type[Config], skips_added_keys: bool) -> None:
        self.keys = keys_of(schema)
        self.tree = tree_of(schema, self.keys)
        self.given = list(schema.defaults)  # the keys that the task or a layer has set
        self.skips_added_keys = skips_added_keys
        self.undeclared: list[str] = []  # the entries of `added_keys` that this schema lacks

    def apply_recipe(self, recipe: Recipe) -> None:
        for name in recipe.added_keys:
            if name not in self.keys and not members_of(name, self.keys):
                self.undeclared.append(name)
        try:
            self.apply(flatten(recipe.sections, self.keys))
        except UserError as error:
            message = f"{recipe.path}: {error}"
            if self.skips_added_keys and isinstance(error, UnknownKey):
                message += self._how_to_list(error.name)
            error.args = (message,)
            raise

    def apply(self, layer: Iterable[tuple[str, Any]]) -> None:
        """Sets each dotted name of one layer to what was typed for it."""
        turned_on = set()
        for name, typed in layer:
            key = find_key(name, self.keys)
            if key is None:
                self._skip_or_refuse(name)
                continue
            value = self._convert(key, name, typed)
            set_value(self.tree, key.name, value)
            if key.name not in self.given:
                self.given.append(key.name)
            if value:
                turned_on.add(key.name)

        for first, second, unset in _ALTERNATIVES:
            if first in turned_on and second in turned_on:
                raise UserError(f"{first} and {second} are alternatives: set only one.")
            if first in turned_on:
                set_value(self.tree, second, unset)
            if second in turned_on:
                set_value(self.tree, first, unset)

    def _convert(self, key: Key, name: str, typed: Any) -> Any:
        if not key.is_mapping:
            return convert(key, typed)
        fields: dict[str, Any] = {}
        if key.name in self.given:  # layers add to each other's fields, but the first replaces the default
            fields = get_value(self.tree, key.name) or {}
        return update_mapping(key, fields, name, typed)

    def _skip_or_refuse(self, name: str) -> None:
        """Raises the error for a name that is no key, unless a user's script added it and a tool is reading."""
        is_added = any(name == added or name.startswith(added + ".") for added in self.undeclared)
        if not is_added:
            raise _unknown(name, self.keys)
        if not self.skips_added_keys:
            raise UserError(
                f"{name} was added by another script (see {ADDED_KEYS}), and this one doesn't declare it. "
                "Run that script, or remove the key."
            )

    def _how_to_list(self, name: str) -> str:
        """Returns the advice for a key that a user's script may declare: to list it, or its section if that is new."""
        section = name.partition(".")[0]
        entry = name if members_of(section, self.keys) else section
        return (
            f" If your own script declares it, add `{ADDED_KEYS}: [{entry}]` to the recipe, or name the config.yaml "
            "of one of its runs."
        )


def _unknown(name: str, keys: dict[str, Key]) -> UserError:
    """Returns the error for a name that is no key, with the likeliest remedy."""
    members = members_of(name, keys)
    if members:
        return UserError(f"{name} is a section, not a key. Set a key in it, such as {members[0]}.")
    section = name.partition(".")[0]
    if section in TASKS and section != "text" and not members_of(section, keys):
        return OtherTask(name, section)
    last_part = name.rpartition(".")[2]
    elsewhere = [known for known in keys if known.rpartition(".")[2] == last_part]
    if len(elsewhere) == 1:
        return UnknownKey(name, f" Did you mean {elsewhere[0]}?")
    return UnknownKey(name, suggestion(name, keys) or " --help lists the keys.")


class _Dumper(yaml.SafeDumper):
    """Writes subclasses of `str` as text, since OmegaConf gives `???` back as one."""


_Dumper.add_multi_representer(str, _Dumper.represent_str)


def dump_config(config: Config) -> str:
    """Returns a recipe that repeats the run. It never asks to overwrite, so passing it back can't delete anything."""
    sections = dataclasses.asdict(config)
    sections["train"]["checkpoint"]["overwrite"] = False
    added_keys = _added_keys(type(config))
    if added_keys:
        sections[ADDED_KEYS] = added_keys
    return yaml.dump(sections, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _added_keys(schema: type[Config]) -> list[str]:
    """Returns the keys that a user's class adds to the task's schema that it derives from."""
    stock_schema = next(base for base in schema.__mro__ if base in TASKS.values())
    stock_keys = keys_of(stock_schema)
    return [name for name in keys_of(schema) if name not in stock_keys]
