"""How a model's tensors are stored: transformers renames some, and fuses others. All of this is its private API."""

from collections.abc import Iterable
from typing import Any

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
        self.expected = plain.state_dict()
        for key in sorted(keys, key=core_model_loading.dot_natural_key):
            name, pattern = self._find_name(key)
            if name is None:
                self.unused.append(key)
            elif pattern is None:
                self.renamed[name] = key
            else:
                self.parts.setdefault(name, []).append((key, pattern))
        for first in self.parts:
            targets = self.converter_of(first).target_patterns
            for target in targets:
                self.converted[first.replace(targets[0], target)] = first

    def _find_name(self, key: str) -> tuple[str | None, str | None]:
        """Returns the name that a key loads into, and the pattern of the converter that it takes."""
        for spelling in (key, text_name(key)):
            name, pattern = core_model_loading.rename_source_key(
                spelling, self._renamings, self._converters, self.plain.base_model_prefix, self.expected
            )
            if name in self.expected:
                return name, pattern
            if spelling in self.expected:
                return spelling, None
        return None, None

    def converter_of(self, first: str) -> Any:
        _, pattern = self.parts[first][0]
        return next(rule for rule in self._converters if pattern in rule.source_patterns)


def as_stored(plain: HFModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renaming and fusing as `save_pretrained` would."""
    if not tensors:
        return {}
    stored: dict[str, Tensor] = core_model_loading.revert_weight_conversion(plain, tensors)
    return stored
