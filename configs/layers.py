"""Lays recipes and overrides over one another, and works out each key's final value, or why it is no key."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from isotrain.common.errors import Mistakes, SeveralMistakes, UserError, close_names, did_you_mean
from isotrain.configs.keys import Key, find_key, members_of
from isotrain.configs.options.tasks import TASKS
from isotrain.configs.options.veomni import VeOmniKeys, refuse_flat_recipe
from isotrain.configs.recipes import ADDED_KEYS, Recipe, flatten
from isotrain.configs.references import References, unresolved_names
from isotrain.configs.values import MOST_LEVELS, convert, update_mapping

log = logging.getLogger(__name__)

_MOST_MISTAKES = 100  # a file of data in a recipe's place has too many to find hints for
# Each entry is two keys and the text that unsets them. Setting one unsets what an earlier layer gave the other.
_ALTERNATIVES = [
    ("model.model_path", "model.config_path", "null"),
    ("train.optimizer.lr_warmup_ratio", "train.optimizer.lr_warmup_steps", "0"),
]


@dataclass(frozen=True)
class _Setting:
    """Holds what a layer gives a key, or one field of a mapping."""

    key: Key
    name: str
    typed: Any
    recipe: Recipe | None  # None for the command line, where nothing is resolved


class _BadValue(UserError):
    """Is a mistake in a value, whose message already names the recipe that holds it."""


class Layers:
    """Keeps what was typed until the last layer is in, since a reference is to a key's final value.

    A layer goes in key by key, not through `OmegaConf.merge`, so that each mistake is named in our own words.
    """

    def __init__(self, keys: dict[str, Key], mistakes: Mistakes, skips_added_keys: bool) -> None:
        self.keys, self.mistakes, self.skips_added_keys = keys, mistakes, skips_added_keys
        self.in_doubt: set[str] = set()  # the keys that the user failed to set
        self.other_task: OtherTask | None = None
        self.veomni = VeOmniKeys(keys, mistakes)
        self._settings: list[_Setting] = []  # those that no later one has replaced, in order
        self._undeclared: list[str] = []  # the entries of `added_keys` that this schema lacks
        self._values: dict[str, Any] = {}
        self._resolving: list[str] = []

    def apply_recipe(self, recipe: Recipe) -> None:
        refuse_flat_recipe(recipe, self.keys)
        for name in recipe.added_keys:
            if name not in self.keys and not members_of(name, self.keys):
                self._undeclared.append(name)
        self.apply(flatten(recipe.sections, self.keys), recipe)

    def apply(self, layer: Iterable[tuple[str, Any]], recipe: Recipe | None = None) -> None:
        """Sets each dotted name of one layer to what was typed for it."""
        given: dict[str, _Setting] = {}
        for name, typed in self.veomni.translate(layer, self._undeclared):
            key = find_key(name, self.keys)
            if key is None:
                self._skip_or_refuse(name, recipe)
                continue
            if recipe:
                self._warn_of_slips(name, typed, recipe, is_repeated=name in given and name in self.keys)
            given[name] = _Setting(key, name, typed, recipe)
            self._add(given[name])

        for first, second, unset in _ALTERNATIVES:
            for name, other in [(first, second), (second, first)]:
                if self._turns_on(given.get(name)) and other not in given:
                    self._add(_Setting(self.keys[other], other, unset, recipe))
                elif name in given and given[name].typed == "0" and other not in given and self._is_on(other):
                    log.warning(f"{name} 0 does nothing here, since {other} is set.")

    def values(self) -> dict[str, Any]:
        """Returns the final value of each key that a layer has set, apart from those with a mistake."""
        values = {}
        for name in dict.fromkeys(setting.key.name for setting in self._settings):
            try:
                values[name] = self._value_of(name)
            except UserError as error:
                self.mistakes.add(error)
                self.in_doubt.add(name)
        for first, second, _ in _ALTERNATIVES:
            is_both = values.get(first) and values.get(second)
            self.mistakes.require(not is_both, f"{first} and {second} are alternatives: set only one.")
        return values

    def _add(self, setting: _Setting) -> None:
        """Layers add to each other's fields of a mapping, so those are kept one by one."""
        key = setting.key
        is_whole_mapping = key.is_mapping and setting.name == key.name
        if is_whole_mapping and isinstance(setting.typed, dict) and setting.typed:
            for field, typed in setting.typed.items():
                self._add(_Setting(key, f"{key.name}.{field}", typed, setting.recipe))
            return
        if not is_whole_mapping:
            self._settings = [earlier for earlier in self._settings if earlier.name != setting.name]
        self._settings.append(setting)

    def _is_on(self, name: str) -> bool:
        return any(self._turns_on(setting) for setting in self._settings if setting.name == name)

    def _turns_on(self, setting: _Setting | None) -> bool:
        if setting is None:
            return False
        if setting.recipe and self._references(setting.recipe).are_in(setting.typed):
            return True
        try:
            return bool(convert(setting.key, setting.typed))
        except UserError:  # it is reported with the final values
            return True

    def _references(self, recipe: Recipe) -> References:
        return References(self.keys, self._value_of, recipe.recorded_texts)

    def _value_of(self, name: str) -> Any:
        """Returns the final value of a key, or of a mapping's field."""
        if name in self._resolving:
            circle = self._resolving[self._resolving.index(name) :]
            raise _BadValue(f"The references of {' and '.join(sorted(circle))} go in a circle. Write a value out.")
        if len(self._resolving) > MOST_LEVELS:
            raise UserError(f"references lead through more than {MOST_LEVELS} keys. Write the value out.")
        if name not in self._values:
            self._resolving.append(name)
            try:
                self._values[name] = self._work_out(name)
            finally:
                self._resolving.pop()
        return self._values[name]

    def _work_out(self, name: str) -> Any:
        key = find_key(name, self.keys)
        assert key is not None
        settings = [setting for setting in self._settings if setting.key is key]
        if name != key.name:
            settings = [setting for setting in settings if setting.name in (name, key.name)]

        value = None if settings else key.default  # the first layer's fields replace a mapping's default
        with Mistakes() as mistakes:
            for setting in settings:
                with mistakes.catching():
                    value = self._convert(setting, value)
        if name == key.name:
            return value
        field = name.removeprefix(key.name + ".")
        if not value or field not in value:
            raise UserError(f"${{{name}}} has no value, since no recipe or override sets that field.")
        return value[field]

    def _convert(self, setting: _Setting, earlier: Any) -> Any:
        key, name, typed, recipe = setting.key, setting.name, setting.typed, setting.recipe
        place = f"{recipe.path}: " if recipe else ""
        try:
            if recipe:
                typed = self._references(recipe).resolve(typed)
        except (_BadValue, SeveralMistakes):
            raise
        except UserError as error:
            raise _BadValue(f"{place}{name}: {error}") from None
        try:
            if key.is_mapping:
                return update_mapping(key, earlier or {}, name, typed)
            return convert(key, typed)
        except UserError as error:
            raise _BadValue(f"{place}{error}") from None

    def _warn_of_slips(self, name: str, typed: Any, recipe: Recipe, is_repeated: bool) -> None:
        if is_repeated:
            log.warning(f"{recipe.path} sets {name} twice, and only the last counts.")
        for word in unresolved_names(typed, self.keys):
            section, dot, _ = word.partition(".")
            if dot and (section in self.keys or members_of(section, self.keys)):
                hint = did_you_mean(likely_keys(word, self.keys))
                log.warning(f"{recipe.path}: ${{{word}}} names no key, so it stays text in {name}.{hint}")
            elif word in os.environ:
                log.warning(f"{recipe.path}: ${{{word}}} stays text in {name}. Did you mean ${{oc.env:{word}}}?")

    def _skip_or_refuse(self, name: str, recipe: Recipe | None) -> None:
        """Notes a name that is no key, unless it holds anchors, or a user's script added it and a tool is reading."""
        if len(self.mistakes.errors) > _MOST_MISTAKES:
            return
        error = unknown(name, self.keys)
        if _is_within(name, self._undeclared):
            if self.skips_added_keys:
                return
            error = UserError(
                f"{name} was added by another script (see {ADDED_KEYS}), and this one doesn't declare it. "
                "Run that script, or remove the key."
            )
        if isinstance(error, UnknownKey):
            if recipe and self._holds_anchors(name, recipe):
                return
            self.in_doubt.update(likely_keys(name, self.keys))
            if recipe and self.skips_added_keys:
                error.args = (f"{error}{self._how_to_list(name)}",)
        if isinstance(error, OtherTask):
            if self.other_task and self.other_task.task == error.task:
                return  # one line says it for the whole section
            self.other_task = self.other_task or error
        if recipe:
            error.args = (f"{recipe.path}: {error}",)
        self.mistakes.add(error)

    def _holds_anchors(self, name: str, recipe: Recipe) -> bool:
        return _is_within(name, [holder for holder in recipe.anchor_holders if not members_of(holder, self.keys)])

    def _how_to_list(self, name: str) -> str:
        """Returns the advice for a key that a user's script may declare: to list it, or its section if that is new."""
        section = name.partition(".")[0]
        entry = name if members_of(section, self.keys) else section
        return (
            f" If your own script declares it, add `{ADDED_KEYS}: [{entry}]` to the recipe, or name the config.yaml "
            "of one of its runs."
        )


def _is_within(name: str, entries: list[str]) -> bool:
    return any(name == entry or name.startswith(entry + ".") for entry in entries)


class OtherTask(UserError):
    """A key is in the section of another task."""

    def __init__(self, name: str, task: str) -> None:
        super().__init__(f"{name} belongs to another task. Run tasks/train_{task}.py, or remove it.")
        self.task = task


class UnknownKey(UserError):
    """A key is in no schema, so it is a typo or belongs to a user's own script."""


def unknown(name: str, keys: dict[str, Key]) -> UserError:
    """Returns the error for a name that is no key, with the likeliest remedy."""
    members = members_of(name, keys)
    if members:
        example = min(members, key=lambda member: keys[member].dangerous)
        return UserError(f"{name} is a section, not a key. Set a key in it, such as {example}.")
    section = name.partition(".")[0]
    if section in TASKS and section != "text" and not members_of(section, keys):
        return OtherTask(name, section)
    hint = did_you_mean(likely_keys(name, keys)) or " --help lists the keys."
    return UnknownKey(f"Unknown key {name}.{hint}")


def likely_keys(name: str, keys: dict[str, Key]) -> list[str]:
    """Returns the keys that `name` may stand for. Dangerous ones are left out last, so no other takes their place."""
    return [known for known in _close_keys(name, keys) if not keys[known].dangerous]


def _close_keys(name: str, keys: dict[str, Key]) -> list[str]:
    """Looks for a misspelt key in the right section, then for a key in the wrong place, and then at whole names."""
    section, _, last = name.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    close = close_names(last, siblings)
    if close:
        return [f"{section}.{sibling}".lstrip(".") for sibling in close]

    # A single word, such as `name` or `enable`, says too little to be looked for in unrelated sections.
    in_reach = members_of(section, keys)
    if not section or "_" in last:
        same_name = [known for known in keys if known.rpartition(".")[2] == last]
        in_reach = same_name or in_reach or list(keys)
    close = close_names(last, dict.fromkeys(known.rpartition(".")[2] for known in in_reach))
    elsewhere = [known for known in in_reach if known.rpartition(".")[2] in close]
    if close and len(elsewhere) == len(close):
        return elsewhere

    close = close_names(name, keys)
    if close or members_of(section, keys):
        return close

    # The name of a mapping's field is the user's own, so only what comes before it can be misspelt.
    return close_names(section, [known for known, key in keys.items() if key.is_mapping])
