"""Applies `model.model_config` to a transformers model's config."""

import copy
from typing import Any

from isotrain.configs.errors import UserError, suggestion


def with_overrides(hf_config: Any, stored: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Builds the config again, so that the fields derived from an overridden one follow it."""
    fields = copy.deepcopy(stored)
    for name, value in overrides.items():
        _override(fields, name, value, hf_config)
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and fields.get("layer_types"):
        repeated = fields["layer_types"] * 1000
        fields["layer_types"] = repeated[: int(overrides["num_hidden_layers"])]
    try:
        changed = type(hf_config).from_dict(fields)
    except Exception as error:
        one_line = " ".join(str(error).split())
        raise UserError(f"model.model_config is not valid: {one_line[:300]}") from None
    changed.name_or_path = hf_config.name_or_path
    return changed


def _override(fields: dict[str, Any], name: str, value: Any, hf_config: Any) -> None:
    """Sets a field by its dotted name. The loaded `hf_config` tells which fields exist, and gives their defaults."""
    *parents, last = [hf_config.attribute_map.get(part, part) for part in name.split(".")]
    section = fields
    known = hf_config.to_dict()
    for parent in parents:
        known = known.get(parent) or {}
        if not isinstance(known, dict):
            raise UserError(f"model.model_config: {parent} is a single value, so there is no {name}.")
        section[parent] = known | (section.get(parent) or {})
        section = section[parent]
    is_rope_parameter = any("rope" in parent for parent in parents)  # each kind of rope has fields of its own
    if last not in known and not is_rope_parameter:
        hint = suggestion(last, known) or " See its config.json."
        raise UserError(f"model.model_config: a {hf_config.model_type} config has no field {name}.{hint}")
    section[last] = value
