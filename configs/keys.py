"""The schema as a flat table of dotted keys, and the conversion of text to a key's declared type."""

import csv
import dataclasses
import json
import math
import operator
import re
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

from omegaconf import BooleanNode, FloatNode, IntegerNode, ValidationError

from isotrain.configs.errors import UserError, brief, suggestion
from isotrain.configs.schema import Change

_NODES: dict[type, Any] = {bool: BooleanNode, int: IntegerNode, float: FloatNode}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "1", "0")
_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


@dataclass(frozen=True)
class Key:
    name: str
    type: Any  # without its `| None`
    optional: bool
    default: Any
    meaning: str
    change: Change
    limits: dict[str, float]

    @property
    def is_mapping(self) -> bool:
        return typing.get_origin(self.type) is dict

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.type) if typing.get_origin(self.type) is Literal else ()

    def convert(self, raw: Any) -> Any:
        """`raw` is text, None or a list, as typed. Nothing has guessed at its type yet, so `no` or `007` is intact."""
        is_list = typing.get_origin(self.type) is list
        if (self.optional or is_list) and raw in (None, "null", "None", ""):
            return [] if is_list else None
        if not is_list:
            return self._scalar(raw, self.type)
        if isinstance(raw, str) and raw.startswith("[") and raw.endswith("]"):
            raw = [_unquote(item) for item in next(csv.reader([raw[1:-1]], skipinitialspace=True)) if item.strip()]
        return [self._scalar(item, typing.get_args(self.type)[0]) for item in (raw if isinstance(raw, list) else [raw])]

    def _scalar(self, raw: Any, kind: Any) -> Any:
        if self.choices:
            if raw in self.choices:
                return raw
            hint = suggestion(str(raw).lower(), self.choices)
            raise UserError(f"{self.name} must be one of {', '.join(self.choices)}, not {brief(raw)}.{hint}")
        wrong = UserError(f"{self.name} must be {_KINDS[kind]}, not {brief(raw) if raw else 'empty'}.")
        if not raw or not isinstance(raw, str) or (kind is bool and raw.lower() not in _BOOLEANS):
            raise wrong
        if kind is str:
            return raw
        if kind is int and re.fullmatch(r"\d+[eE]\+?\d", raw):
            raw = int(float(raw))
        try:
            value = kind(_NODES[kind]().validate_and_convert(raw))
        except ValidationError:
            raise wrong from None
        if kind is float and not math.isfinite(value):
            raise wrong
        for limit, bound in self.limits.items():
            holds, words = _LIMITS[limit]
            if not holds(value, bound):
                raise UserError(f"{self.name} must be {words} {bound}, not {raw}.")
        return value


def _unquote(item: str) -> str:
    item = item.strip()
    return item[1:-1] if len(item) > 1 and item[0] == item[-1] == "'" else item


def untyped(raw: Any) -> Any:
    """The value of a field that has no declared type, as in `model.model_config`: JSON if it parses, else text."""
    if isinstance(raw, list):
        return [untyped(item) for item in raw]
    if isinstance(raw, dict):
        return {name: untyped(item) for name, item in raw.items()}
    try:
        return raw if raw is None else json.loads(raw.lower() if raw in ("True", "False") else raw)
    except ValueError:
        return raw


def keys_of(schema: type, prefix: str = "") -> dict[str, Key]:
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        kind: Any = field.type
        if dataclasses.is_dataclass(kind):
            keys |= keys_of(typing.cast(type, kind), name + ".")
            continue
        optional = isinstance(kind, types.UnionType)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        keys[name] = Key(name, typing.get_args(kind)[0] if optional else kind, optional, default, **field.metadata)
    for name, default in getattr(schema, "defaults", {}).items():
        keys[name] = dataclasses.replace(keys[name], default=default)
    return keys


def values_of(config: Any) -> dict[str, Any]:
    """A config's values by dotted key."""
    return {name: operator.attrgetter(name)(config) for name in keys_of(type(config))}


def build(schema: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """The inverse of `values_of`. Keys that are left out take their defaults."""
    arguments = {}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            arguments[field.name] = build(field.type, values, name + ".")
        elif name in values:
            arguments[field.name] = values[name]
    return schema(**arguments)


def show(value: Any) -> str:
    """A value as a user would type it."""
    if value is None or value in ([], {}):
        return "unset"
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
