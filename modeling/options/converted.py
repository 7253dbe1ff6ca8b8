"""Loads a tensor that transformers makes of several stored ones, as it stacks a layer's experts. Its API is private."""

import copy
from collections.abc import Iterable
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import MergeModulelist

from isotrain.common.errors import UserError, reason
from isotrain.modeling.edges.stored_keys import StoredKeys


class Converted:
    """Is such a tensor. Like a safetensors slice, a stack of experts reads only those that it is indexed with."""

    def __init__(self, keys: StoredKeys, name: str, stored: dict[str, Any]) -> None:
        self.plain, self.name, self.stored = keys.plain, name, stored
        self.first = keys.converted[name]
        self.parts, self.converter = keys.parts[self.first], keys.converter_of(self.first)
        self.whole: Tensor | None = None
        try:
            if keys.expected[name].ndim == 3 and all(map(_keeps_experts_apart, self.converter.operations)):
                # Converting without values shows the shape, and any part that is missing or doesn't fit, on every rank.
                empty = [(key, rule, torch.empty(stored[key].get_shape(), device="meta")) for key, rule in self.parts]
                self.shape = self._convert(empty, self.plain).shape
            else:
                self.whole = self._convert([(key, rule, stored[key][...]) for key, rule in self.parts], self.plain)
                self.shape = self.whole.shape
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"Can't assemble {name} from the stored weights: {reason(error)}.") from None

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, rows: slice | EllipsisType) -> Tensor:
        if self.whole is not None:
            return self.whole[rows]
        experts = rows if isinstance(rows, slice) else slice(None)
        parts = []
        for pattern in dict.fromkeys(pattern for _, pattern in self.parts):
            keys = [key for key, its_pattern in self.parts if its_pattern == pattern]
            if isinstance(self.converter.operations[0], MergeModulelist):  # each expert has a key of its own
                parts += [(key, pattern, self.stored[key][...]) for key in keys[experts]]
            else:
                parts += [(key, pattern, self.stored[key][experts]) for key in keys]
        # A converter that takes either orientation asks the model for the shape that it wants.
        return self._convert(parts, SimpleNamespace(get_parameter=lambda name: self.plain.get_parameter(name)[experts]))

    def _convert(self, parts: Iterable[tuple[str, str, Tensor]], model: Any) -> Tensor:
        """Runs the converter on parts, each a key, the pattern that it matched, and its value."""
        converter = copy.deepcopy(self.converter)
        for key, pattern, part in parts:
            converter.add_tensor(self.first, key, pattern, part)
        value = converter.convert(self.first, model=model, config=self.plain.config)[self.name]
        tensor: Tensor = value[0] if isinstance(value, list) else value
        return tensor


def _keeps_experts_apart(operation: Any) -> bool:
    kind = type(operation).__name__
    if kind == "MergeModulelist":
        return bool(operation.dim == 0)
    if kind == "Transpose":
        return bool(operation.dim0 > 0 and operation.dim1 > 0)
    return kind in ("Concatenate", "Interleave") and operation.dim > 0
