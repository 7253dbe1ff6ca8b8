"""Declares keys, views a schema or a config as a flat table of dotted keys, and builds a config from one."""

import copy
import dataclasses
import json
import operator
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from omegaconf import MISSING, DictConfig, OmegaConf, ValidationError

from isotrain.common.errors import Mistakes, UserError, reason

# What it takes to change a key when resuming:
#   free: nothing.
#   explicit: a `load_path`.
#   stream: a `load_path` and `reset_data`.
#   fixed: a new run.
#   content: the key names files, and what they hold is compared instead.
Change = Literal["free", "explicit", "stream", "fixed", "content"]

_SCALARS = (bool, int, float, str)


def key(default: Any, meaning: str, change: Change = "explicit", *, dangerous: bool = False, **limits: float) -> Any:
    """Declares a key. `limits` are any of `least`, `above`, `most` and `below`, and apply to each item of a list.

    A `dangerous` key deletes or discards something, or runs others' code. It is never suggested for a misspelt one.
    """
    metadata = {"meaning": meaning, "change": change, "limits": limits, "dangerous": dangerous}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Key:
    """Describes one key of a schema, whether it was declared with `key` or as a plain dataclass field."""

    name: str
    type: Any  # without its `| None`
    optional: bool  # it may be None
    required: bool  # it has no default, and `default` is None
    default: Any
    meaning: str
    change: Change
    limits: dict[str, float]
    dangerous: bool = False

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.type) is list

    @property
    def is_mapping(self) -> bool:
        return typing.get_origin(self.type) is dict

    @property
    def item_type(self) -> Any:
        """The type of a list's items or a mapping's values, or else the key's own type."""
        arguments = typing.get_args(self.type)
        if arguments and (self.is_list or self.is_mapping):
            return arguments[-1]
        return self.type

    @property
    def choices(self) -> dict[str, Any]:
        """The values that a `Literal` allows, by their spelling. It is empty for any other type."""
        if typing.get_origin(self.item_type) is not Literal:
            return {}
        return {show(choice): choice for choice in typing.get_args(self.item_type)}

    @property
    def description(self) -> str:
        """The meaning and the choices, for --help and the reference."""
        if not self.choices:
            return self.meaning
        return f"{self.meaning} One of: {', '.join(self.choices)}.".lstrip()


def keys_of(schema: type, prefix: str = "") -> dict[str, Key]:
    """Returns the keys of a dataclass and of its sections, by dotted name, in the order of their declaration."""
    annotations = _annotations(schema)
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        annotation = annotations[field.name]
        if dataclasses.is_dataclass(annotation):
            keys |= _section_keys(name, annotation, field)
        else:
            keys[name] = _describe(name, annotation, field)
    for name, default in getattr(schema, "defaults", {}).items():
        keys[name] = dataclasses.replace(keys[name], default=default, required=False)
    return keys


def _annotations(schema: Any) -> dict[str, Any]:
    """Returns the types of a dataclass's fields, which are only text under `from __future__ import annotations`."""
    try:
        annotations = typing.get_type_hints(schema)
    except NameError as error:
        raise UserError(
            f"A type in {schema.__name__} can't be found: {error}. Define or import it at the top level of its file."
        ) from None
    fields = {field.name for field in dataclasses.fields(schema)}
    for name, annotation in annotations.items():
        is_no_field = annotation in (ClassVar, dataclasses.KW_ONLY) or typing.get_origin(annotation) is ClassVar
        if name not in fields and not is_no_field:
            raise UserError(f"{schema.__name__}.{name} is not a dataclass field: put @dataclass above its class.")
    return annotations


def _section_keys(name: str, section: Any, field: dataclasses.Field[Any]) -> dict[str, Key]:
    """Returns a section's keys. A factory such as `lambda: MyOptions(smoothing=0.2)` gives them other defaults."""
    keys = keys_of(section, name + ".")
    if field.default_factory is section:
        return keys
    instance = _default(field)
    if instance is dataclasses.MISSING:
        return keys
    for member, default in values_of(instance).items():
        full_name = f"{name}.{member}"
        if full_name not in keys:
            raise UserError(f"{name} is declared as {section.__name__}: declare it as {type(instance).__name__}.")
        keys[full_name] = dataclasses.replace(keys[full_name], default=default, required=False)
    return keys


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def _describe(name: str, annotation: Any, field: dataclasses.Field[Any]) -> Key:
    members = typing.get_args(annotation)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    optional = is_union and len(members) == 2 and types.NoneType in members
    kind = annotation
    if optional:
        kind = next(member for member in members if member is not types.NoneType)
    default = _default(field)
    required = default is dataclasses.MISSING
    described = Key(
        name=name,
        type=kind,
        optional=optional,
        required=required,
        default=None if required else default,
        meaning=field.metadata.get("meaning", ""),
        change=field.metadata.get("change", "explicit"),
        limits=field.metadata.get("limits", {}),
        dangerous=field.metadata.get("dangerous", False),
    )
    if not _is_supported(described):
        raise UserError(
            f"{name} can't be a key, since its type is {annotation}. Use bool, int, float, str or a Literal, "
            "a list[...] or dict[str, ...] of one of them, any of these with `| None`, or a dataclass for a section."
        )
    if not field.init:
        raise UserError(f"{name} can't be a key, since it has init=False. Make it a property.")
    return described


def _is_supported(key: Key) -> bool:
    """Says whether the key's values can be typed on a command line, and come back unchanged from YAML and JSON."""
    if key.is_mapping and typing.get_args(key.type)[:1] != (str,):
        return False
    if key.is_mapping and key.item_type is Any:
        return True
    if key.choices:
        return all(type(choice) in _SCALARS for choice in key.choices.values())
    return key.item_type in _SCALARS


def members_of(section: str, keys: dict[str, Key]) -> list[str]:
    """Returns the names of the keys in a section, and none if `section` is no section."""
    return [name for name in keys if name.startswith(section + ".")]


def find_key(name: str, keys: dict[str, Key]) -> Key | None:
    """Returns the key that `name` sets: the key of that name, or the mapping that it is a field of."""
    if name in keys:
        return keys[name]
    for candidate in keys.values():
        if candidate.is_mapping and name.startswith(candidate.name + "."):
            return candidate
    return None


def values_of(config: Any) -> dict[str, Any]:
    """Returns a config's values by dotted key."""
    return {name: operator.attrgetter(name)(config) for name in keys_of(type(config))}


def build(schema: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Builds a config from what `values_of` gave, or a section from the values whose names start with `prefix`.

    Keys that are left out take their defaults, and names that the schema lacks are ignored.
    """
    given = {name: values[prefix + name] for name in keys_of(schema) if prefix + name in values}
    with Mistakes() as mistakes:
        return instantiate(tree_of(schema, given), mistakes)


def show(value: Any) -> str:
    """Returns a value as a user would type it."""
    if value is None or value in ([], {}):
        return "unset"
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to a scalar, or to each scalar in nested lists and dicts."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    return function(value)


def tree_of(schema: type, values: dict[str, Any]) -> DictConfig:
    """Returns the structured config of `schema`, with these values by dotted key in place of its defaults."""
    defaults = {name: key.default for name, key in keys_of(schema).items() if not key.required}
    try:
        tree: DictConfig = OmegaConf.structured(_unchecked_instance(schema, defaults))
    except ValidationError as error:
        raise UserError(f"The default of {error.full_key} doesn't have its declared type: {reason(error)}.") from None
    for name, value in values.items():
        section = OmegaConf.select(tree, name.rpartition(".")[0])
        OmegaConf.set_readonly(section, False)  # the section of a frozen dataclass starts out read-only
        OmegaConf.update(tree, name, map_leaves(_escape, value), merge=False)
    return tree


def _unchecked_instance(schema: Any, defaults: dict[str, Any], prefix: str = "") -> Any:
    """Returns an instance of `schema` that holds the defaults, made without running `__init__`.

    Given the class itself, OmegaConf would call each section's factory, and a section's checks may refuse its own
    defaults ("No model is named").
    """
    instance = object.__new__(schema)
    annotations = typing.get_type_hints(schema)
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if dataclasses.is_dataclass(annotations[field.name]):
            value = _unchecked_instance(annotations[field.name], defaults, name + ".")
        elif name in defaults:
            value = map_leaves(_escape, defaults[name])
        else:
            value = MISSING
        object.__setattr__(instance, field.name, value)  # also works for a frozen dataclass
    return instance


def instantiate(tree: DictConfig, mistakes: Mistakes, prefix: str = "") -> Any:
    """Builds the dataclasses, which runs their checks. A section that fails them is kept, so that all checks run."""
    schema: Any = OmegaConf.get_type(tree)
    annotations = typing.get_type_hints(schema)
    values: dict[str, Any] = {}
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if dataclasses.is_dataclass(annotations[field.name]):
            values[field.name] = instantiate(tree[field.name], mistakes, name + ".")
        elif OmegaConf.is_missing(tree, field.name):
            mistakes.add(UserError(f"{name} has no default: set it in the recipe, or with `--{name} value`."))
            values[field.name] = None
        else:
            value = tree[field.name]
            values[field.name] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value

    instance = object.__new__(schema)
    try:
        schema.__init__(instance, **values)
    except UserError as error:
        mistakes.add(error)
    except Exception:
        if not mistakes.errors:  # or else a user's own check has tripped over a value that is already reported
            raise
    return instance


def _escape(value: Any) -> Any:
    """Escapes `${` and `???` in text, which OmegaConf would read as an interpolation and as a missing value."""
    if not isinstance(value, str):
        return value
    if value.lstrip("\\") == MISSING:
        return "\\" + value
    # The backslashes just before `${` are doubled, and one more escapes the `${` itself.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
