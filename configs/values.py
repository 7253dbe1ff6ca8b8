"""Converts what a user typed for a key to the key's type, and checks its range."""

import csv
import json
import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import FloatNode, IntegerNode, ValidationError

from isotrain.common.errors import UserError, brief, reason, suggestion
from isotrain.configs.keys import Key

MOST_LEVELS = 20  # of nesting, in a recipe or a field's value

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_UNSET = (None, "null", "None", "")
# These values are refused unless they are the key's default, which config.yaml must be able to repeat.
_ONLY_AS_DEFAULT = [("", ""), (".inf", math.inf), ("-.inf", -math.inf)]
_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


class Setting(NamedTuple):
    """Holds what a recipe or an override gives a key, or one field of a dict."""

    name: str
    typed: Any  # text, None, or a list or dict of them. Nothing has guessed at its type, so `no` and `007` are intact
    recipe: Path | None = None
    holds_anchors: bool = False  # then it needn't name a key

    def mistake(self, message: object) -> UserError:
        return UserError(f"{self.recipe}: {message}" if self.recipe else str(message))


class Quoted(str):
    """Is text that a recipe has in quotes."""


def map_leaves(function: Callable[[Any], Any], value: Any, level: int = 0) -> Any:
    """Applies a function to a scalar, or to each scalar in nested lists and dicts."""
    if level > MOST_LEVELS:
        raise RecursionError
    if isinstance(value, list):
        return [map_leaves(function, item, level + 1) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item, level + 1) for name, item in value.items()}
    return function(value)


def final_value(key: Key, settings: list[Setting]) -> Any:
    """Returns a key's value after its settings. Those of a dict add to each other's fields, but not to its default."""
    value = None if settings else key.default
    for setting in settings:
        try:
            if key.is_dict:
                value = _update_fields(key, value or {}, setting)
            else:
                value = _convert(key, setting.typed)
        except UserError as error:
            raise setting.mistake(error) from None
        except RecursionError:
            raise setting.mistake(f"{setting.name} is nested more than {MOST_LEVELS} levels deep.") from None
    return value


def _convert(key: Key, typed: Any) -> Any:
    if (typed, key.default) in _ONLY_AS_DEFAULT:
        return key.default
    if key.optional and typed in _UNSET:
        return None
    if key.is_list:
        return [_convert_item(key, item) for item in _list_items(key, typed)]
    return _convert_item(key, typed)


def _update_fields(key: Key, fields: dict[str, Any], setting: Setting) -> dict[str, Any] | None:
    """Sets some fields of a dict such as `model.model_config`. Each is replaced whole, and its name may hold dots."""
    given = setting.typed
    if setting.name != key.name:
        given = {setting.name.removeprefix(key.name + "."): given}
    guessed = map_leaves(guess_type, given)
    map_leaves(str, guessed)  # checks the depth of what was JSON
    if guessed is None:
        return None if key.optional else {}
    if not isinstance(guessed, dict):
        raise UserError(f"{key.name} holds fields: set one as `--{key.name}.FIELD value`.")
    if key.item_type is Any:
        return fields | guessed
    texts = given if isinstance(given, dict) else map_leaves(str, guessed)
    return fields | {field: _convert_item(key, text) for field, text in texts.items()}


def guess_type(typed: Any) -> Any:
    """Returns a scalar of a field that has no declared type: JSON where the text parses, or else the text.

    A bare `no` or `off` is false, as it is for other keys. As text, a template would take it for true.
    """
    if typed is None:
        return None
    if typed in ("True", "False") or (typed.lower() in _BOOLEANS and not isinstance(typed, Quoted)):
        return _BOOLEANS[typed.lower()]
    try:
        return json.loads(typed)
    except ValueError:
        return str(typed)


def _list_items(key: Key, typed: Any) -> list[Any]:
    """Returns the items of a YAML list or of `[a,b]`. Anything else is a list of one."""
    if typed in _UNSET:
        return []
    if isinstance(typed, list):
        return typed
    if not (isinstance(typed, str) and typed.startswith("[") and typed.endswith("]")):
        return [typed]
    with suppress(ValueError):
        if all(isinstance(item, str) for item in json.loads(typed)):
            return list(json.loads(typed))
    inside = typed[1:-1]
    quote = "'" if inside.lstrip().startswith("'") else '"'
    if re.match(r"[^\[]*\]", re.sub(f"{quote}.*?{quote}", "", inside)):  # the first bracket closes before the end
        return [typed]
    try:
        items = next(csv.reader([inside], skipinitialspace=True, quotechar=quote))
    except csv.Error as error:
        raise UserError(f"{key.name} is not a list like [a,b], on one line: {reason(error)}.") from None
    return [re.sub(r"^'(.*)'$", r"\1", item.strip()) for item in items if item.strip()]


def _convert_item(key: Key, typed: Any) -> Any:
    if key.choices:
        if isinstance(typed, str) and typed in key.choices:
            return key.choices[typed]
        hint = suggestion(str(typed), key.choices)
        raise UserError(f"{key.name} must be one of {', '.join(key.choices)}, not {brief(typed)}.{hint}")
    value = _parse(key.item_type, str(typed)) if typed and isinstance(typed, str) else None
    if value is None:
        raise UserError(f"{key.name} must be {_TYPE_NAMES[key.item_type]}, not {brief(typed) if typed else 'empty'}.")
    for limit, bound in key.limits.items():
        holds, words = _LIMITS[limit]
        if key.item_type is not str and not holds(value, bound):
            raise UserError(f"{key.name} must be {words} {bound:,}, not {typed[:80]}.")
    return value


def _parse(kind: type, text: str) -> Any:
    """Returns the text as a `kind`, or None if it isn't one."""
    if kind is str:
        return text
    if kind is bool:
        return (_BOOLEANS | {"1": True, "0": False}).get(text.lower())
    if kind is int and re.fullmatch(r"\d{1,20}(\.\d{1,20})?[eE]\+?\d\d?", text):  # such as 2.6e9
        text = str(Fraction(text))
    try:
        number = (IntegerNode() if kind is int else FloatNode()).validate_and_convert(text)
    except ValidationError:
        return None
    return number if abs(number) < math.inf else None
