"""Declares keys, views a schema or a config as a flat table of dotted keys, and builds a config from one."""

import copy
import dataclasses
import json
import operator
import types
import typing
from dataclasses import MISSING, dataclass, replace
from typing import Any, ClassVar, Literal

from isotrain.common.errors import Mistakes, UserError

# What it takes to change a key when resuming:
#   free: nothing.
#   explicit: a `load_path`.
#   stream: a `load_path` and `reset_data`.
#   fixed: a new run.
#   content: the key names files, and what they hold is compared instead.
Change = Literal["free", "explicit", "stream", "fixed", "content"]


def key(default: Any, meaning: str, change: Change = "explicit", *, dangerous: bool = False, **limits: float) -> Any:
    """Declares a key. `limits` are any of `least`, `above`, `most` and `below`, and apply to each item of a list.

    A `dangerous` key deletes or discards something, or runs others' code. It is never suggested for a misspelt one.
    """
    metadata = {"key": {"meaning": meaning, "change": change, "limits": limits, "dangerous": dangerous}}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Key:
    """Describes one key of a schema, whether it was declared with `key` or as a plain dataclass field."""

    name: str
    is_list: bool
    is_dict: bool
    item_type: Any  # of a list's items, of a dict's values, or of the single value
    choices: dict[str, Any]  # what a `Literal` allows, by spelling
    optional: bool  # it may be None
    default: Any  # or MISSING
    meaning: str = ""
    change: Change = "explicit"
    limits: dict[str, float] = dataclasses.field(default_factory=dict)
    dangerous: bool = False

    @property
    def description(self) -> str:
        """The meaning and the choices, for --help and the reference."""
        return f"{self.meaning} One of: {', '.join(self.choices)}.".lstrip() if self.choices else self.meaning


def keys_of(schema: Any, prefix: str = "") -> dict[str, Key]:
    """Returns the keys of a dataclass and of its sections, by dotted name, in the order of their declaration."""
    annotations = typing.get_type_hints(schema)
    for name in annotations.keys() - {field.name for field in dataclasses.fields(schema)}:
        if (typing.get_origin(annotations[name]) or annotations[name]) not in (ClassVar, dataclasses.KW_ONLY):
            raise UserError(f"{schema.__name__}.{name} is not a dataclass field: put @dataclass above its class.")
    keys: dict[str, Key] = {}
    defaults: dict[str, Any] = {}
    for field in dataclasses.fields(schema):
        name, annotation = prefix + field.name, annotations[field.name]
        if not dataclasses.is_dataclass(annotations[field.name]):
            keys[name] = _describe(name, annotation, field)
            continue
        keys |= keys_of(annotation, name + ".")
        # A factory such as `lambda: MyOptions(smoothing=0.2)` gives the section other defaults.
        if field.default_factory is not annotation and (section := _default(field)) is not MISSING:
            if type(section) is not annotation:
                raise UserError(f"{name} has a default of another class: declare it as {type(section).__name__}.")
            defaults |= {f"{field.name}.{member}": value for member, value in values_of(section).items()}
    for name, default in (defaults | getattr(schema, "defaults", {})).items():
        keys[prefix + name] = replace(keys[prefix + name], default=default)
    return keys


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _describe(name: str, kind: Any, field: dataclasses.Field[Any]) -> Key:
    """Refuses a field whose values can't be typed on a command line, and come back unchanged from YAML and JSON."""
    members, default = set(typing.get_args(kind)), _default(field)
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    optional = is_union and len(members) == 2 and types.NoneType in members
    if optional:
        (kind,) = members - {types.NoneType}
    is_list = typing.get_origin(kind) is list and bool(typing.get_args(kind))
    is_dict = typing.get_origin(kind) is dict and typing.get_args(kind)[:1] == (str,)
    if is_list or is_dict:
        kind = typing.get_args(kind)[-1]
    choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
    is_scalar = {*map(type, choices)} <= {bool, int, float, str} if choices else kind in (bool, int, float, str)
    if not (is_scalar or (is_dict and kind is Any)) or not field.init or (default is None and not optional):
        raise UserError(
            f"{name} can't be a key. That is an argument of __init__ whose type is bool, int, float, str or a Literal, "
            "or a list[...] or dict[str, ...] of one of them, with `| None` if it may be None."
        )
    spellings = {show(choice): choice for choice in choices}
    return Key(name, is_list, is_dict, kind, spellings, optional, default, **field.metadata.get("key", {}))


def members_of(section: str, keys: dict[str, Key]) -> list[str]:
    """Returns the names of the keys in a section, and none if `section` is no section."""
    return [name for name in keys if name.startswith(section + ".")]


def find_key(name: str, keys: dict[str, Key]) -> Key | None:
    """Returns the key that `name` sets: the key of that name, or the dict that it is a field of."""
    dicts = (key for key in keys.values() if key.is_dict and name.startswith(key.name + "."))
    return keys.get(name) or next(dicts, None)


def values_of(config: Any) -> dict[str, Any]:
    """Returns a config's values by dotted key."""
    return {name: operator.attrgetter(name)(config) for name in keys_of(type(config))}


def build(schema: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Builds a config from what `values_of` gave, or a section from the values whose names start with `prefix`.

    Keys that are left out take their defaults, and names that the schema lacks are ignored.
    """
    complete = {name: values.get(name, key.default) for name, key in keys_of(schema, prefix).items()}
    with Mistakes() as mistakes:
        return _instantiate(schema, complete, prefix, mistakes)


def _instantiate(schema: Any, values: dict[str, Any], prefix: str, mistakes: Mistakes) -> Any:
    """Makes the dataclasses, which runs their checks. A section that fails them is kept, so that all checks run."""
    annotations = typing.get_type_hints(schema)
    arguments = {}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if name not in values:
            arguments[field.name] = _instantiate(annotations[field.name], values, name + ".", mistakes)
        elif values[name] is MISSING:
            raise UserError(f"{name} has no default: set it in the recipe, or with `--{name} value`.")
        else:
            arguments[field.name] = copy.deepcopy(values[name])
    instance = object.__new__(schema)
    with mistakes.catching():
        instance.__init__(**arguments)
    return instance


def show(value: Any) -> str:
    """Returns a value as a user would type it."""
    if value is None or value in ([], {}):
        return "unset"
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
