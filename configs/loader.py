"""Makes a checked config from a recipe and command-line overrides, and writes a config back as a recipe."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml

from isotrain.common.errors import Mistakes, UserError, close_names
from isotrain.common.metrics_file import TRIAL
from isotrain.common.secrets import redact
from isotrain.common.user_code import locate
from isotrain.configs import recipes
from isotrain.configs.keys import Key, build, find_key, keys_of, members_of, show, values_of
from isotrain.configs.recipes import ADDED_KEYS, Layer, Setting, final_value
from isotrain.configs.schema import Config

log = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", bound=Config)

_TASKS = {"distill": "distill", "dpo": "dpo", "reward": "reward", "rl": "rl", "dpo_config": "dpo"}  # by section
_MOST_UNKNOWN = 100  # a file of data in a recipe's place has too many names to find hints for
# Each entry is two keys, the text that unsets them, and a pattern for all such texts. Setting one of the keys unsets
# what an earlier layer gave the other.
_ALTERNATIVES = [
    ("model.model_path", "model.config_path", "null", "null|None|"),
    ("train.optimizer.lr_warmup_ratio", "train.optimizer.lr_warmup_steps", "0", "[0.]+"),
]


class _OtherTask(UserError):
    """A key is in the section of another task."""

    def __init__(self, name: str) -> None:
        self.task = _TASKS[name.partition(".")[0]]
        super().__init__(f"{name} belongs to another task. Run tasks/train_{self.task}.py, or remove it.")


def load_config(schema: type[ConfigT], argv: Sequence[str]) -> ConfigT:
    """Reads `[RECIPE] [overrides]`: the schema's defaults, then the recipe's bases, the recipe, and the overrides."""
    return _load(schema, argv, is_tool=False)


def load_tool_config(schema: type[ConfigT], argv: Sequence[str]) -> ConfigT:
    """Is `load_config` for the tools, which don't know a user's own class and so skip the recipe's `added_keys`."""
    return _load(schema, argv, is_tool=True)


def load_any_config(argv: Sequence[str]) -> Config:
    """Loads a recipe for a tool, with the schema of the task whose section it has."""
    try:
        return load_tool_config(Config, argv)
    except _OtherTask as error:
        from isotrain.configs.options.tasks import TASKS

        return load_tool_config(TASKS[error.task], argv)


def _load(schema: type[ConfigT], argv: Sequence[str], is_tool: bool) -> ConfigT:
    keys = keys_of(schema)
    if "--help" in argv or "-h" in argv:
        if os.environ.get("RANK", "0") == "0":
            _print_help(keys)
        raise SystemExit(0)
    if not argv:
        raise UserError("Name a recipe, such as configs/text/qwen3.yaml. --help lists the keys.")

    mistakes = Mistakes()
    layers = _read_layers(argv, keys, mistakes, is_tool)
    with mistakes:
        meant = _refuse_unknown(layers, keys, mistakes, is_tool)
        stack = _stack(layers, keys)
        values = _final_values(stack, keys, mistakes)
        in_doubt = meant | (stack.keys() - values.keys())  # the keys that the user failed to set
        try:
            config: ConfigT = build(schema, values)
        except UserError as error:  # a check that names a key in doubt saw its default, so it is left out
            mistakes += [text for text in error.args if in_doubt.isdisjoint(re.findall(r"[\w.]*\w", str(text)))]
        except Exception:
            if not mistakes:  # or else a user's own check has tripped over a value that is already reported
                raise
    config.recipe_path = locate(argv[0])
    if TRIAL in os.environ:  # under `isotrain regress`, not even the script may write to the user's folder
        config.train.checkpoint.output_dir = json.loads(os.environ[TRIAL])["folder"]

    changed = [name for name, value in values.items() if value != keys[name].default]
    changed += [f"model.model_config.{field}" for field in config.model.model_config]
    for start, cause in config.switched_off().items():
        for name in changed:
            if name.startswith(start):
                log.warning(f"{name} does nothing here, since {cause}.")
    return config


def _read_layers(argv: Sequence[str], keys: dict[str, Key], mistakes: Mistakes, is_tool: bool) -> list[Layer]:
    """Returns the settings of each recipe and of the command line, less anchors and what another script added."""
    layers: list[Layer] = []
    added_keys: list[str] = []
    path = locate(argv[0])
    if os.path.isfile(path) or not (path.startswith("-") or "=" in path):
        layers, added_keys = recipes.read_recipe(Path(path), keys, mistakes)
        argv = argv[1:]
    layers.append(list(recipes.read_overrides(argv, keys, mistakes)))

    undeclared = tuple(f"{name}." for name in added_keys if name not in keys and not members_of(name, keys))

    def is_skipped(setting: Setting) -> bool:
        section, dot, _ = setting.name.partition(".")
        if f"{setting.name}.".startswith(undeclared):
            if not is_tool:
                mistakes.append(f"{setting.name} was added by another script. Run that script, or remove the key.")
            return True
        is_ours = members_of(section, keys) or members_of(_TASKS.get(section, section), keys)
        if section in _TASKS and not is_ours and (dot or not setting.typed):
            raise _OtherTask(setting.name)
        return setting.holds_anchors and not members_of(section, keys)

    layers = [[each for each in layer if find_key(each.name, keys) or not is_skipped(each)] for layer in layers]
    if all(find_key(setting.name, keys) and setting.typed != "fsdp1" for layer in layers for setting in layer):
        return layers
    from isotrain.configs.options.veomni import translate

    return translate(layers, keys, mistakes)


def _refuse_unknown(layers: list[Layer], keys: dict[str, Key], mistakes: Mistakes, is_tool: bool) -> set[str]:
    """Notes each name that is no key, and returns the keys that were likely meant."""
    meant = set()
    unknown = [setting for layer in layers for setting in layer if not find_key(setting.name, keys)]
    for setting in unknown[:_MOST_UNKNOWN]:
        name = setting.name
        if members := members_of(name, keys):
            example = min(members, key=lambda member: keys[member].dangerous)
            mistakes.append(setting.placed(f"{name} is a section. Set a key in it, such as {example}."))
            continue
        likely = [known for known in _close_keys(name, keys) if not keys[known].dangerous]
        meant.update(likely)
        hint = f"Did you mean {' or '.join(likely)}?" if likely else "--help lists the keys."
        if is_tool and setting.recipe and not likely:
            hint += f" If your own script declares it, list it or its section under {ADDED_KEYS} in the recipe."
        mistakes.append(setting.placed(f"Unknown key {name}. {hint}"))
    return meant


def _close_keys(name: str, keys: dict[str, Key]) -> list[str]:
    """Looks for a misspelt key, then for a key in the wrong section, and then for a misspelt dict before its field."""
    section, _, last = name.rpartition(".")
    in_reach = [known for known in keys if known.startswith(section) or "_" in last]  # one word says too little
    misplaced = [known for known in in_reach if known.rpartition(".")[2] in (last, last + "s")]
    dicts = [known for known, key in keys.items() if key.is_dict and not members_of(section, keys)]
    return close_names(name, keys) or (misplaced if len(misplaced) == 1 else close_names(section, dicts))


def _stack(layers: list[Layer], keys: dict[str, Key]) -> dict[str, list[Setting]]:
    """Returns each key's settings that no later one replaces: one, or for a dict one for each field."""
    stack: dict[str, list[Setting]] = {}
    for layer in layers:
        given = set()
        for setting in layer:
            if not (key := find_key(setting.name, keys)):
                continue
            if setting.recipe and setting.name in given:
                log.warning(f"{setting.recipe} sets {setting.name} twice, and only the last counts.")
            given.add(setting.name)
            is_whole_dict = key.is_dict and setting.name == key.name
            kept = [earlier for earlier in stack.get(key.name, []) if is_whole_dict or earlier.name != setting.name]
            stack[key.name] = [*kept, setting]
        for first, second, unset, off in _ALTERNATIVES:
            turned_on = [x for x in (first, second) if x in stack and not re.fullmatch(off, str(stack[x][0].typed))]
            for name, other in [(first, second), (second, first)]:
                if name in given and other not in given and name in turned_on:
                    stack[other] = [Setting(other, unset)]
                elif name in given and other not in given and unset == "0" and other in turned_on:
                    log.warning(f"{name} 0 does nothing here, since {other} is set.")
    return stack


def _final_values(stack: dict[str, list[Setting]], keys: dict[str, Key], mistakes: Mistakes) -> dict[str, Any]:
    """Returns the value of each key that is set, and has no mistake."""
    references = None
    if any(setting.recipe and "${" in str(setting.typed) for settings in stack.values() for setting in settings):
        from isotrain.configs.options.references import References

        references = References(keys, stack)
    values = {}
    for name in stack:
        with mistakes.catching():
            try:
                values[name] = references.value_of(name) if references else final_value(keys[name], stack[name])
            except RecursionError:
                mistakes.append(f"{name} is nested over {recipes.MOST_LEVELS} levels deep, or refers to itself.")
    for first, second, *_ in _ALTERNATIVES:
        if values.get(first) and values.get(second):
            mistakes.append(f"{first} and {second} are alternatives: set only one.")

    paths = values.get("data.train_path", [])
    if len(paths) == 1 and re.search(r",|\.ya?ml$", paths[0], re.IGNORECASE):
        from isotrain.configs.options.veomni import expand_sources

        values |= expand_sources(paths[0], values, mistakes)
    return values


def _print_help(keys: dict[str, Key]) -> None:
    print("usage: SCRIPT RECIPE.yaml [--key value | --key=value | key=value]...\n")
    print("A list is [a,b], null unsets a key, and a boolean flag alone means true.\n")
    for key in keys.values():
        default = "required" if key.default is MISSING else f"default: {show(key.default)}"
        print(f"  --{key.name}  ({default})\n      {key.description}")


def dump_config(config: Config, already_there: str = "") -> str:
    """Returns a recipe that repeats the run. It never asks to overwrite, so passing it back can't delete anything.

    A value with a secret is left to an environment variable, unless it is in the text that is `already_there`.
    """
    keys = keys_of(type(config))
    variables: dict[str, str] = {}  # by the value that each stands for

    def as_typed(value: Any, is_untyped: bool) -> Any:
        if not isinstance(value, str):
            return value
        text = json.dumps(value) if is_untyped and recipes.guess_type(value) != value else str(value)
        if redact(text) != text and text not in already_there:
            name = next((name for name in os.environ if os.environ[name] == text), f"HIDDEN_{len(variables) + 1}")
            return f"${{oc.env:{variables.setdefault(text, name)}}}"
        if "${" in text:
            from isotrain.configs.options.references import escape

            return escape(text, keys)
        return text

    recipe: dict[str, Any] = {}
    for name, value in (values_of(config) | {"train.checkpoint.overwrite": False}).items():
        *sections, last = name.split(".")
        branch = recipe
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[last] = recipes.map_leaves(partial(as_typed, is_untyped=keys[name].item_type is Any), value)
    stock_keys = keys_of(next(base for base in type(config).__mro__ if base.__module__.startswith("isotrain.configs")))
    if added_keys := [name for name in keys if name not in stock_keys]:
        recipe[ADDED_KEYS] = added_keys
    notes = "".join(f"# {name} stands for {redact(value)!r}, with its secret.\n" for value, name in variables.items())
    return notes + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
