"""Holds a config in OmegaConf while it is put together: a typed tree of defaults that is updated, then built."""

import dataclasses
import re
import typing
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf, ValidationError

from isotrain.configs.errors import UserError, reason
from isotrain.configs.mistakes import Mistakes


def default_tree(schema: type, defaults: dict[str, Any]) -> DictConfig:
    """Returns the structured config of `schema`. A key that `defaults` leaves out must be set before it is built."""
    try:
        tree: DictConfig = OmegaConf.structured(_unchecked_instance(schema, defaults))
    except ValidationError as error:
        raise UserError(f"The default of {error.full_key} doesn't have its declared type: {reason(error)}.") from None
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
            value = _escape(defaults[name])
        else:
            value = MISSING
        object.__setattr__(instance, field.name, value)  # also works for a frozen dataclass
    return instance


def set_value(tree: DictConfig, name: str, value: Any) -> None:
    """Replaces the value of the dotted key `name`."""
    section = OmegaConf.select(tree, name.rpartition(".")[0])
    OmegaConf.set_readonly(section, False)  # the section of a frozen dataclass starts out read-only
    OmegaConf.update(tree, name, _escape(value), merge=False)


def get_value(tree: DictConfig, name: str) -> Any:
    value = OmegaConf.select(tree, name)
    if OmegaConf.is_config(value):
        return OmegaConf.to_object(value)
    return value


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
            values[field.name] = get_value(tree, field.name)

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
    """Escapes `${` and `???` in all text, which OmegaConf would read as an interpolation and as a missing value."""
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, dict):
        return {name: _escape(item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if value.lstrip("\\") == MISSING:
        return "\\" + value
    # The backslashes just before `${` are doubled, and one more escapes the `${` itself.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
