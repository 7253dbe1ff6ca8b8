"""Decides each exported tensor's key, file and type, which are the source's where it has one, and rounds to that."""

import functools
import json
import math
from collections import Counter
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from isotrain.checkpoint.edges.assets import WEIGHTS, Source
from isotrain.checkpoint.edges.tensor_files import Entry, entries_of
from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.edges.layer_kinds import set_precision
from isotrain.modeling.edges.meta_model import HFModel, plain_copy, stored_tensors, tied_names
from isotrain.modeling.edges.stored_keys import StoredKeys, as_stored

SHARD_BYTES = 2 * 2**30  # of a model that has no source's files to follow

_AT_ONCE = 2**18  # elements, so that the temporaries stay in the processor's cache


class Layout:
    """The stored form of the tensors `names` of `plain`, a model as transformers builds it, and of what is carried.

    `usual_dtype` is for tensors that the source lacks, if it has none at all. `new_dtype` converts the model.
    """

    def __init__(
        self,
        plain: HFModel,
        names: Collection[str],
        source: Source,
        usual_dtype: torch.dtype,
        new_dtype: torch.dtype | None,
    ) -> None:
        self.plain = plain
        self.headers = source.headers
        self.stored = entries_of(source.headers)
        self.usual_dtype = _commonest_dtype(self.stored) or usual_dtype
        self.new_dtype = new_dtype
        self.tensors = {name: tensor.to("meta") for name, tensor in stored_tensors(plain).items() if name in names}

        self.keys_by_name: dict[str, list[str]] = {}  # of those stored as they are held; a tied one may have two
        self.source_keys: dict[str, str] = {}  # of the others, by the key that transformers would give them
        replaced = self._match_keys()
        left_out = replaced | set(source.dropped_keys)
        self.carried = [key for key in self.stored if key not in left_out]
        self.exact_keys = self.as_stored(self._exact_tensors()).keys()
        self.entries = self._make_entries()

    def leave_out_carried(self) -> None:
        for key in self.carried:
            del self.entries[key]
        self.carried = []

    def _match_keys(self) -> set[str]:
        """Finds the source's keys for the model's tensors, and returns all those that these tensors replace."""
        theirs = StoredKeys(self.plain, self.stored)
        ties = tied_names(self.plain)
        replaced = set()
        for name, key in theirs.renamed.items():
            first = ties.get(name, name)
            if first in self.tensors:
                self.keys_by_name.setdefault(first, []).append(key)
                replaced.add(key)

        others = {name: tensor for name, tensor in self.tensors.items() if name not in self.keys_by_name}
        ours = StoredKeys(self.plain, as_stored(self.plain, others))
        if ours.renamed:  # there is a new head, which transformers 4 finds only if the other keys have their prefix
            for name, keys in self.keys_by_name.items():
                if keys == [name.removeprefix(f"{self.plain.base_model_prefix}.")]:
                    self.stored[name] = self.stored.pop(keys[0])
                    self.keys_by_name[name] = [name]
                    replaced.add(name)
        for first, parts in theirs.parts.items():
            if first not in self.tensors:
                continue
            replaced.update(key for key, _ in parts)
            our_parts = ours.parts.get(first, [])
            if [pattern for _, pattern in our_parts] == [pattern for _, pattern in parts]:
                self.source_keys |= {our_key: key for (our_key, _), (key, _) in zip(our_parts, parts, strict=True)}
        return replaced

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns tensors by their keys, given those of one or more whole blocks by their names."""
        stored: dict[str, Tensor] = {}
        others = {}
        for name, tensor in tensors.items():
            tensor = tensor.reshape(self.tensors[name].shape)  # a scalar loses the dimension that FSDP needed
            if name in self.keys_by_name:
                stored |= dict.fromkeys(self.keys_by_name[name], tensor)
            else:
                others[name] = tensor
        for key, tensor in as_stored(self.plain, others).items():
            key = self.source_keys.get(key, key)
            # transformers loads some experts in either orientation, and always saves them in its own.
            if key in self.stored and tensor.ndim == 3 and self.stored[key].shape != tensor.shape:
                tensor = tensor.mT
            stored[key] = tensor
        return stored

    def _make_entries(self) -> dict[str, Entry]:
        own = self.as_stored(self.tensors)

        entries = {}
        carried = set(self.carried)
        for key, entry in self.stored.items():
            if key in own:
                entries[key] = Entry(
                    entry.file, self._convert(entry.dtype, key in self.exact_keys), tuple(own[key].shape)
                )
            elif key in carried:
                entries[key] = Entry(entry.file, self._convert(entry.dtype, False), self._carried_shape(key))

        last_file = max((entry.file for entry in self.stored.values()), default=WEIGHTS)
        for key in sorted(own.keys() - entries.keys()):
            tensor = own[key]
            dtype = self.new_dtype or self.usual_dtype
            if key in self.exact_keys or not tensor.is_floating_point():
                dtype = tensor.dtype
            entries[key] = Entry(last_file, dtype, tuple(tensor.shape))
        return entries if self.stored else _in_shards(entries)

    def _exact_tensors(self) -> dict[str, Tensor]:
        """Returns the buffers, and the parameters that transformers keeps in fp32."""
        in_bf16 = plain_copy(self.plain).requires_grad_(False)
        set_precision(in_bf16, torch.bfloat16)
        rounded = {name for name, parameter in in_bf16.named_parameters() if parameter.dtype == torch.bfloat16}
        return {name: tensor for name, tensor in self.tensors.items() if name not in rounded}

    def _convert(self, dtype: torch.dtype, is_exact: bool) -> torch.dtype:
        """What the source or the model keeps more exact than the rest stays so, whatever type is asked for."""
        if self.new_dtype is None or not dtype.is_floating_point:
            return dtype
        is_wider = dtype.itemsize > self.new_dtype.itemsize
        if is_wider and (is_exact or dtype != self.usual_dtype):
            return dtype
        return self.new_dtype

    def _carried_shape(self, key: str) -> tuple[int, ...]:
        """A layer for multi-token prediction may have its own embedding and head, which grow with the model's."""
        shape = self.stored[key].shape
        if shape == self._stored_embedding_shape and ("embed" in key or "head" in key):
            return (vocab_size(self.plain.config), *shape[1:])
        return shape

    @functools.cached_property
    def _stored_embedding_shape(self) -> tuple[int, ...] | None:
        embedding = self.plain.get_input_embeddings().weight
        for name, parameter in self.plain.named_parameters():
            if parameter is embedding and name in self.keys_by_name:
                return self.stored[self.keys_by_name[name][0]].shape
        return None

    def index_file(self, source_index: bytes | None) -> bytes | None:
        """Returns the index of the files, which is the source's own if it still holds. A single file has none."""
        if source_index and self.entries == entries_of(self.headers):
            return source_index
        if all(entry.file == WEIGHTS for entry in self.entries.values()):
            return None
        index = json.loads(source_index or "{}")
        metadata = index.setdefault("metadata", {})
        metadata["total_size"] = sum(entry.nbytes for entry in self.entries.values())
        if "total_parameters" in metadata:
            metadata["total_parameters"] += _count(self.entries) - _count(self.stored)
        index["weight_map"] = {key: self.entries[key].file for key in sorted(self.entries)}
        return (json.dumps(index, indent=2) + "\n").encode()


def _count(entries: dict[str, Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries.values())


def _commonest_dtype(entries: dict[str, Entry]) -> torch.dtype | None:
    """Returns the type of most of the stored numbers, which a config can misstate."""
    counts: Counter[torch.dtype] = Counter()
    for entry in entries.values():
        if entry.dtype.is_floating_point:
            counts[entry.dtype] += math.prod(entry.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _in_shards(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Spreads the tensors over files of at most `SHARD_BYTES`. A larger tensor gets a file of its own."""
    numbers = {}
    count = 1
    held_bytes = 0
    for key, entry in entries.items():
        if held_bytes and held_bytes + entry.nbytes > SHARD_BYTES:
            count += 1
            held_bytes = 0
        numbers[key] = count
        held_bytes += entry.nbytes
    if count == 1:
        return entries
    files = {key: f"model-{number:05}-of-{count:05}.safetensors" for key, number in numbers.items()}
    return {key: entry._replace(file=files[key]) for key, entry in entries.items()}


def round_stochastically(tensor: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds a finite tensor up or down, by chances that make it right on average. What `dtype` can hold is kept.

    Random bits are added to those that are then dropped. They depend only on the seed and the element's place.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1
    generator = np.random.PCG64(seed)
    rounded = torch.empty(tensor.shape, dtype=dtype)
    for values, target in zip(tensor.flatten().split(_AT_ONCE), rounded.view(-1).split(_AT_ONCE), strict=True):
        noise = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)] & dropped
        bits = values.float().view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        target.copy_((bits & ~dropped).view(torch.float32))
    return rounded
