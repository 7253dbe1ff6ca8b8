"""How a model's tensors are stored: transformers renames some, and fuses others. All of this is its private API."""

import copy
from collections.abc import Iterable
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from isotrain.modeling.edges.meta_model import HFModel
from isotrain.modeling.edges.names import text_name


class StoredKeys:
    """Sorts the keys of stored tensors by what they become in `plain`, a model as transformers builds it."""

    def __init__(self, plain: HFModel, keys: Iterable[str]) -> None:
        self.plain = plain
        self.renamed: dict[str, str] = {}  # by name, the key of a tensor that is stored as it is held
        # A converter makes one or more tensors from several stored ones. By the name of the first that it makes, this
        # holds the stored keys, each with the pattern that it matched.
        self.parts: dict[str, list[tuple[str, str]]] = {}
        self.converted: dict[str, str] = {}  # for each tensor that a converter makes, the name of that first one
        self.unused: list[str] = []

        rules = conversion_mapping.get_model_conversion_mapping(plain)
        self._renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        self._expected = plain.state_dict()
        for key in sorted(keys, key=core_model_loading.dot_natural_key):
            name, pattern = self._find_name(key)
            if name is None:
                self.unused.append(key)
            elif pattern is None:
                self.renamed[name] = key
            else:
                self.parts.setdefault(name, []).append((key, pattern))
        for first in self.parts:
            targets = self._converter_of(first).target_patterns
            for target in targets:
                self.converted[first.replace(targets[0], target)] = first

    def _find_name(self, key: str) -> tuple[str | None, str | None]:
        """Returns the name that a key loads into, and the pattern of the converter that it takes."""
        for spelling in (key, text_name(key)):
            name, pattern = core_model_loading.rename_source_key(
                spelling, self._renamings, self._converters, self.plain.base_model_prefix, self._expected
            )
            if name in self._expected:
                return name, pattern
            if spelling in self._expected:
                return spelling, None
        return None, None

    def _converter_of(self, first: str) -> Any:
        _, pattern = self.parts[first][0]
        return next(rule for rule in self._converters if pattern in rule.source_patterns)

    def convert(self, name: str, stored: dict[str, Any]) -> Tensor:
        """Assembles one of the `converted` tensors from safetensors slices."""
        parts = [(key, pattern, stored[key][...]) for key, pattern in self.parts[self.converted[name]]]
        return self.convert_parts(name, parts, self.plain)

    def convert_parts(self, name: str, parts: Iterable[tuple[str, str, Tensor]], model: Any) -> Tensor:
        """Runs a tensor's converter on parts, each a key, its pattern and its value."""
        first = self.converted[name]
        converter = copy.deepcopy(self._converter_of(first))
        for key, pattern, part in parts:
            converter.add_tensor(first, key, pattern, part)
        value = converter.convert(first, model=model, config=self.plain.config)[name]
        tensor: Tensor = value[0] if isinstance(value, list) else value
        return tensor

    def is_stack(self, name: str) -> bool:
        """Says whether a `converted` tensor is a stack of experts, each of which is made of its own stored values."""
        operations = self._converter_of(self.converted[name]).operations
        return self._expected[name].ndim == 3 and all(map(_keeps_experts_apart, operations))

    def has_key_for_each_expert(self, name: str) -> bool:
        return isinstance(self._converter_of(self.converted[name]).operations[0], core_model_loading.MergeModulelist)


def _keeps_experts_apart(operation: Any) -> bool:
    kind = type(operation).__name__
    if kind == "MergeModulelist":
        return bool(operation.dim == 0)
    if kind == "Transpose":
        return bool(operation.dim0 > 0 and operation.dim1 > 0)
    return kind in ("Concatenate", "Interleave") and operation.dim > 0


class StoredStack:
    """Is a stack of experts that, like a safetensors slice, reads only the experts that it is indexed with."""

    def __init__(self, keys: StoredKeys, name: str, stored: dict[str, Any]) -> None:
        self.keys, self.name, self.stored = keys, name, stored
        self.parts = keys.parts[keys.converted[name]]
        # Converting without values shows the shape, and any part that is missing or doesn't fit, on every rank.
        empty = [(key, pattern, torch.empty(stored[key].get_shape(), device="meta")) for key, pattern in self.parts]
        self.shape = keys.convert_parts(name, empty, keys.plain).shape

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, experts: slice | EllipsisType) -> Tensor:
        if not isinstance(experts, slice):
            experts = slice(None)
        parts = []
        for pattern in dict.fromkeys(pattern for _, pattern in self.parts):
            keys = [key for key, its_pattern in self.parts if its_pattern == pattern]
            if self.keys.has_key_for_each_expert(self.name):
                parts += [(key, pattern, self.stored[key][...]) for key in keys[experts]]
            else:
                parts += [(key, pattern, self.stored[key][experts]) for key in keys]
        # A converter that takes either orientation asks the model for the shape that it wants.
        model = SimpleNamespace(get_parameter=lambda name: self.keys.plain.get_parameter(name)[experts])
        return self.keys.convert_parts(self.name, parts, model)


def as_stored(plain: HFModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renaming and fusing as `save_pretrained` would."""
    if not tensors:
        return {}
    stored: dict[str, Tensor] = core_model_loading.revert_weight_conversion(plain, tensors)
    return stored
