"""Applies overrides of the rotary embedding, in the spellings of transformers 4 and 5, to `rope_parameters`."""

import copy
import dataclasses
from contextlib import suppress
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from isotrain.common.errors import UserError, brief, suggestion

_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_")  # how the names begin that a new scaling leaves alone
OLD_ROPE_FIELDS = ("rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")
_NAMES = ("rope_parameters", *OLD_ROPE_FIELDS)


def is_rope_override(name: str, hf_config: Any) -> bool:
    """A model's own code may still keep transformers 4's fields, which are then like any others."""
    declared = [field.name for field in dataclasses.fields(hf_config)]
    if _is_own_code(hf_config) and "rope_parameters" not in declared:
        return False
    return bool(getattr(hf_config, "rope_parameters", None)) and name.partition(".")[0] in _NAMES


def _is_own_code(hf_config: Any) -> bool:
    return not type(hf_config).__module__.startswith("transformers.")


class Rope:
    """Holds a model's `rope_parameters` while they are changed: one set of them, or one for each type of layer."""

    def __init__(self, hf_config: Any) -> None:
        self.parameters: dict[str, Any] = copy.deepcopy(hf_config.rope_parameters)
        self.by_layer_type = {name: value for name, value in self.parameters.items() if isinstance(value, dict)}
        self._written: list[tuple[str, dict[str, Any], str, Any]] = []  # an override's name, a set, a field and a value

    def override(self, name: str, value: Any) -> None:
        first, *rest = name.split(".")
        if first == "rope_parameters" and self.by_layer_type:
            self._override_layer_types(name, rest, value)
        elif first in ("rope_parameters", "rope_scaling"):
            self._override_set(name, self._main_set(name), rest, value)
        elif rest:
            raise UserError(f"{first} is a single value, so there is no {name}.")
        elif first == "rope_local_base_freq":
            self._write(name, self._layer_type(name, "sliding_attention"), "rope_theta", value)
        else:  # it stands for all the layers that have had the same value
            before = self._main_set(name).get(first)
            for parameters in self.by_layer_type.values() or [self.parameters]:
                if parameters.get(first) == before:
                    self._write(name, parameters, first, value)

    def check(self, hf_config: Any) -> None:
        """Refuses overrides that contradict each other, and fields that the kind of scaling never reads."""
        kinds = ["default", *ROPE_INIT_FUNCTIONS]
        for name, parameters, field, value in self._written:
            if parameters.get(field) != value:
                raise UserError(f"{name} is {brief(value)}, but another override replaces that. Keep one.")
            kind = parameters.get("rope_type", "default")
            if field == "rope_type" and kind not in kinds and not _is_own_code(hf_config):
                raise UserError(f"{name}: rope_type must be one of {', '.join(kinds)}, not {brief(kind)}.")
            usable = _usable_fields(hf_config, parameters)
            if usable and field not in usable and not field.startswith(_NOT_SCALING):
                hint = suggestion(field, usable) or " Set its rope_type too, or leave it out."
                raise UserError(f"{name}: the rope_type {kind} has no field {field}.{hint}")

    def _override_layer_types(self, name: str, path: list[str], value: Any) -> None:
        if path:
            self._override_set(name, self._layer_type(name, path[0]), path[1:], value)
            return
        if not isinstance(value, dict):
            raise UserError(f"{name} holds fields for each of {', '.join(self.by_layer_type)}.")
        for layer_type, fields in value.items():
            self._override_set(name, self._layer_type(name, layer_type), [], fields)

    def _override_set(self, name: str, parameters: dict[str, Any], path: list[str], value: Any) -> None:
        """Sets one field. With no `path` it replaces the scaling, as `rope_scaling` did in transformers 4."""
        if path:
            self._write(name, parameters, ".".join(path), value)
            return
        if not isinstance(value, dict | None):
            raise UserError(f"{name} holds fields, such as {name}.rope_type and {name}.factor.")
        for field in list(parameters):
            if not field.startswith(_NOT_SCALING):
                del parameters[field]
        parameters["rope_type"] = "default"
        for field, item in (value or {}).items():
            self._write(name, parameters, field, item)

    def _write(self, name: str, parameters: dict[str, Any], field: str, value: Any) -> None:
        if field in ("type", "rope_type"):  # the first is the older name
            field = "rope_type"
            if "type" in parameters:
                parameters["type"] = value
        parameters[field] = value
        self._written.append((name, parameters, field, value))

    def _main_set(self, name: str) -> dict[str, Any]:
        """Returns what transformers 4's fields described. Where layers differ, that is those with full attention."""
        if len(self.by_layer_type) > 1:
            return self._layer_type(name, "full_attention")
        return next(iter(self.by_layer_type.values()), self.parameters)

    def _layer_type(self, name: str, layer_type: str) -> dict[str, Any]:
        if layer_type in self.by_layer_type:
            return self.by_layer_type[layer_type]
        if not self.by_layer_type:
            raise UserError(f"{name}: all of this model's layers have the same rope. Set rope_theta.")
        places = " or ".join(f"rope_parameters.{known}" for known in self.by_layer_type)
        raise UserError(f"{name}: this model's rope depends on the type of layer. Set a field of {places}.")


def _usable_fields(hf_config: Any, parameters: dict[str, Any]) -> set[str]:
    """Returns the fields of a kind of scaling, or none if transformers doesn't know it.

    Its validation has the list, but only logs a field that is not on it.
    """
    usable: set[str] = set()

    def record(kind: str, received: set[str], *known: set[str] | None, **more: set[str] | None) -> None:
        for names in (*known, *more.values()):
            usable.update(names or ())

    config = copy.copy(hf_config)
    config._check_received_keys = record
    validate = getattr(config, f"_validate_{parameters.get('rope_type')}_rope_parameters", None)
    if validate:
        with suppress(Exception):  # a field is missing, which building the config reports
            validate(dict(parameters), ignore_keys=config.ignore_keys_at_rope_validation)
    return usable
