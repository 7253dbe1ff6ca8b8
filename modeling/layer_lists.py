"""Keeps a config's lists with an entry for each layer, such as `layer_types`, in step with its overrides."""

import itertools
import re
from typing import Any

_NAME = re.compile("layer|block")
_FEW_LAYERS = 8  # up to here, a list may have their number by chance, so its name must tell


def layer_lists(fields: dict[str, Any], layers: int) -> list[str]:
    """Returns the names of the fields that have an entry for each of `layers`."""
    names = []
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == layers and (_NAME.search(name) or layers > _FEW_LAYERS):
            names.append(name)
    return names


def resized(entries: list[Any], layers: int) -> list[Any]:
    """Returns a list for another depth. The first layers stay as they are, and further ones repeat them."""
    if entries == list(range(len(entries))):  # it holds the numbers of some layers, which happen to be all
        return list(range(layers))
    return list(itertools.islice(itertools.cycle(entries), layers))


def per_layer_config(stored: dict[str, Any], old_types: list[Any], new_types: list[Any]) -> dict[int, Any]:
    """Returns the new layers' own fields: those of the layer that each repeats, or else of one of its type."""
    by_number = {int(number): fields for number, fields in stored.items()}
    changed = {}
    for number, layer_type in enumerate(new_types):
        original = number % len(old_types)
        if old_types[original] != layer_type and layer_type in old_types:
            original = old_types.index(layer_type)
        if original in by_number:
            changed[number] = by_number[original]
    return changed
