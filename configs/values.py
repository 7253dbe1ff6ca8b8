"""Converts what a user typed for a key to the key's type, and checks its range.

What was typed is text, None, or a list or dict of them. Nothing has guessed at its type, so `no` and `007` are intact.
"""

import csv
import json
import math
import operator
import re
from contextlib import suppress
from fractions import Fraction
from typing import Any

from omegaconf import BooleanNode, FloatNode, IntegerNode, ValidationError

from isotrain.common.errors import UserError, brief, reason, suggestion
from isotrain.configs.keys import Key, map_leaves

MOST_LEVELS = 20  # of nesting, in a recipe or a field's value. OmegaConf recurses several calls deep for each

# These are the converters of a structured config. They get one item at a time, so that a message can quote the item.
_CONVERTERS: dict[type, Any] = {bool: BooleanNode, int: IntegerNode, float: FloatNode}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEAN_WORDS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_BOOLEANS = (*_BOOLEAN_WORDS, "1", "0")  # OmegaConf would also take y, n and any integer
_UNSET = (None, "null", "None", "")
# These values are refused unless they are the key's default, which config.yaml must be able to repeat.
_ONLY_AS_DEFAULT = [("", ""), (".inf", math.inf), ("-.inf", -math.inf)]
_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


class Quoted(str):
    """Is text that a recipe has in quotes."""


def convert(key: Key, typed: Any) -> Any:
    """Returns the value of a key that holds a scalar or a list."""
    if (typed, key.default) in _ONLY_AS_DEFAULT:
        return key.default
    if key.optional and typed in _UNSET:
        return None
    if key.is_list:
        return [_convert_item(key, item) for item in _list_items(key, typed)]
    return _convert_item(key, typed)


def update_mapping(key: Key, fields: dict[str, Any], name: str, typed: Any) -> dict[str, Any] | None:
    """Returns the `fields` of a mapping such as `model.model_config`, after `name` sets some or all of them.

    A field is replaced whole, and its name may hold dots. OmegaConf would merge into it, and nest at the dots.
    """
    given = typed
    if name != key.name:
        given = {name.removeprefix(key.name + "."): typed}
    try:
        converted = map_leaves(_guess_type, given)
        is_too_deep = _levels(converted) > MOST_LEVELS
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise UserError(f"{name} is nested more than {MOST_LEVELS} levels deep. Flatten it.")
    if converted is None:
        return None if key.optional else {}
    if not isinstance(converted, dict):
        raise UserError(f"{name} holds fields: set one as `--{name}.FIELD value`.")
    if key.item_type is not Any:
        items = given if isinstance(given, dict) else {field: str(item) for field, item in converted.items()}
        converted = {field: _convert_item(key, item) for field, item in items.items()}
    return fields | converted


def _levels(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(_levels, value), default=0)


def _list_items(key: Key, typed: Any) -> list[Any]:
    """Returns the items of a YAML list or of `[a,b]`. Anything else is a list of one."""
    if typed in _UNSET:
        return []
    if isinstance(typed, list):
        return typed
    if not (isinstance(typed, str) and typed.startswith("[") and typed.endswith("]")):
        return [typed]
    with suppress(ValueError, RecursionError):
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
    return [_unquote(item.strip()) for item in items if item.strip()]


def _unquote(item: str) -> str:
    if len(item) > 1 and item.startswith("'") and item.endswith("'"):
        return item[1:-1]
    return item


def _convert_item(key: Key, typed: Any) -> Any:
    if key.choices:
        return _choose(key, typed)
    try:
        value = _parse(key.item_type, typed)
    except ValidationError:
        quoted = brief(typed) if typed else "empty"
        raise UserError(f"{key.name} must be {_TYPE_NAMES[key.item_type]}, not {quoted}.") from None
    if key.item_type is str:
        return value
    for limit, bound in key.limits.items():
        holds, words = _LIMITS[limit]
        if not holds(value, bound):
            raise UserError(f"{key.name} must be {words} {bound:,}, not {typed[:80]}.")
    return value


def _choose(key: Key, typed: Any) -> Any:
    if isinstance(typed, str) and typed in key.choices:
        return key.choices[typed]
    hint = suggestion(str(typed).lower(), key.choices)
    raise UserError(f"{key.name} must be one of {', '.join(key.choices)}, not {brief(typed)}.{hint}")


def _parse(kind: type, typed: Any) -> Any:
    """Returns the text as a `kind`, or raises a ValidationError."""
    if not typed or not isinstance(typed, str):
        raise ValidationError("not a scalar")
    typed = str(typed)  # OmegaConf's converters refuse a subclass, such as `Quoted`
    if kind is str:
        return typed
    if kind is bool and typed.lower() not in _BOOLEANS:
        raise ValidationError("not a boolean")
    if kind is int and re.fullmatch(r"\d{1,20}(\.\d{1,20})?[eE]\+?\d\d?", typed):  # OmegaConf doesn't read 2.6e9
        typed = str(Fraction(typed))
    value = _CONVERTERS[kind]().validate_and_convert(typed)
    if kind is float and not math.isfinite(value):
        raise ValidationError("not finite")
    return value


def _guess_type(typed: Any) -> Any:
    """Returns a scalar of a field that has no declared type: JSON where the text parses, or else the text.

    A bare `no` or `off` is false, as it is for other keys. As text, a template would take it for true.
    """
    if typed is None:
        return None
    if typed in ("True", "False") or (typed.lower() in _BOOLEAN_WORDS and not isinstance(typed, Quoted)):
        return _BOOLEAN_WORDS[typed.lower()]
    try:
        return json.loads(typed)
    except ValueError:
        return str(typed)


def protect_text(value: Any) -> Any:
    """Returns an untyped scalar for a recipe, with JSON's quotes around text that would pass for a number."""
    if isinstance(value, str) and _guess_type(value) != value:
        return json.dumps(value)
    return value
