"""Which rank's file holds which rows of each tensor, and reading tensors back in any sharding.

Tensors are sharded by rows, so every rank works the whole layout out for itself. torch's distributed checkpoint
would gather every rank's plan and compare the shards in pairs, and on loading have every rank read every header.
"""

import itertools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor

from isotrain.checkpoint.edges.tensor_files import DTYPE_NAMES, DTYPES
from isotrain.common.errors import UserError, reason
from isotrain.parallel.edges.tensors import cutting_dimensions, local, local_rows, rows_at

INDEX = "index.json"

Index = dict[str, dict[str, Any]]  # each tensor's shape and dtype, with first_rank and rows_per_rank or else shards


def tensor_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def build_index(tensors: dict[str, Tensor]) -> Index:
    """Decides which ranks write each tensor. Replicas share the tensors out, so that each is written once."""
    index: Index = {}
    lists: dict[Any, list[tuple[str, int, int]]] = {}  # most stacks of experts have the same one
    bytes_by_replica: dict[int, int] = defaultdict(int)
    for name in sorted(tensors, key=lambda name: (-tensors[name].numel(), name)):
        tensor = tensors[name]
        first_rank, shards = 0, 1
        cuts = []
        if isinstance(tensor, DTensor):
            cuts = [tensor.device_mesh.size(dimension) for dimension in cutting_dimensions(tensor)]
            shards = math.prod(cuts)
            replica = min(range(tensor.device_mesh.size() // shards), key=bytes_by_replica.__getitem__)
            bytes_by_replica[replica] += tensor.numel() * tensor.element_size()
            first_rank = replica * shards
        index[name] = {"shape": list(tensor.shape), "dtype": DTYPE_NAMES[tensor.dtype]}
        if isinstance(tensor, DTensor) and shards > max(cuts):  # it is cut twice, so the ranks' rows are not in order
            layout = (len(tensor), tensor.device_mesh, first_rank)
            if layout not in lists:
                lists[layout] = _list_shards(tensor, first_rank, shards)
            index[name]["shards"] = lists[layout]
        else:
            index[name] |= {"first_rank": first_rank, "rows_per_rank": math.ceil(_row_count(tensor.shape) / shards)}
    return index


def _list_shards(tensor: DTensor, first_rank: int, count: int) -> list[tuple[str, int, int]]:
    """Returns the file, the first row and the end of each shard of one replica, apart from empty ones."""
    shards = []
    coordinates = itertools.product(*map(range, tensor.device_mesh.shape))  # in the order of the ranks
    for rank, coordinate in zip(range(first_rank, first_rank + count), coordinates, strict=False):
        rows = rows_at(tensor, coordinate)
        if rows.stop > rows.start:
            shards.append((tensor_file(rank), rows.start, rows.stop))
    return shards


def first_row(entry: dict[str, Any], rank: int) -> int | None:
    """Returns where a rank's shard of a tensor starts, or None if that rank writes none of it."""
    if "shards" in entry:
        own_file = tensor_file(rank)
        return next((start for file, start, _ in entry["shards"] if file == own_file), None)
    row: int = (rank - entry["first_rank"]) * entry["rows_per_rank"]
    if 0 <= row < _row_count(entry["shape"]) and all(entry["shape"]):
        return row
    return None


def _row_count(shape: Any) -> int:
    """A scalar counts as one row."""
    return int(shape[0]) if shape else 1


class Tensors:
    """A checkpoint's tensors, which can be read in any sharding."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: Index = {}
        if (folder / INDEX).exists():
            self.index = json.loads((folder / INDEX).read_bytes())["tensors"]
        else:
            self._read_headers()
        self.shapes = {name: torch.Size(entry["shape"]) for name, entry in self.index.items()}

    def _read_headers(self) -> None:
        """Format 1 has no index, so this lists each tensor's shards from the headers of all files."""
        for path in self.folder.glob("*.safetensors"):
            with safe_open(path, framework="pt") as file:
                for name, sharding in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                    stored = file.get_slice(name)
                    shape = stored.get_shape()
                    entry = self.index.setdefault(name, {"shape": shape, "dtype": stored.get_dtype(), "shards": []})
                    start = sharding["saved_offsets"][0] if shape else 0
                    stop = start + _row_count(shape)
                    entry["shards"].append((path.name, start, stop))
                    if shape:
                        entry["shape"][0] = max(entry["shape"][0], stop)

    def read(self, name: str) -> Tensor:
        """Returns one full tensor."""
        tensor = torch.empty(self.shapes[name], dtype=DTYPES[self.index[name]["dtype"]])
        self._load({name: tensor})
        return tensor

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Fills all of a run's tensors in place. Each rank opens only the files that hold its own shards."""
        same_shape = {}
        for name, tensor in tensors.items():
            if name not in self.shapes:
                raise self._another_model(f"{name} is missing, and should be {list(tensor.shape)}")
            shape = self.shapes[name]
            if shape == tensor.shape:
                same_shape[name] = tensor
            elif shape == () and tensor.shape == (1,):  # the first release didn't give scalar parameters a dimension
                local(tensor).copy_(self.read(name))
            else:
                raise self._another_model(f"{name} has shape {list(shape)}, and should be {list(tensor.shape)}")
        for name in self.shapes:
            if name.startswith("optimizer.") and name not in tensors:
                raise self._another_model(f"this one has no place for {name}")
        self._load(same_shape)

    def _another_model(self, fault: str) -> UserError:
        return UserError(
            f"{self.folder} belongs to another model: {fault}. Use the model settings that it was trained with. "
            "To change them, or to add a chat template's tokens, start a new run from its `isotrain export`."
        )

    def _load(self, tensors: dict[str, Tensor]) -> None:
        reads_by_file: dict[str, list[tuple[str, slice, Tensor]]] = defaultdict(list)
        for name, tensor in tensors.items():
            target = torch.atleast_1d(local(tensor))
            if not target.numel():
                continue
            rows = local_rows(tensor) if tensor.ndim else slice(0, 1)
            for file_name, start, stop in self._shards_with(name, rows):
                first, last = max(start, rows.start), min(stop, rows.stop)
                part = target[first - rows.start : last - rows.start]
                reads_by_file[file_name].append((name, slice(first - start, last - start), part))

        for file_name, reads in reads_by_file.items():
            try:
                with safe_open(self.folder / file_name, framework="pt") as file:
                    for name, stored_rows, part in reads:
                        part.copy_(file.get_slice(name)[stored_rows if self.shapes[name] else ...])
            except (OSError, SafetensorError) as error:
                raise UserError(f"Can't read {self.folder / file_name}: {reason(error)}.") from None

    def _shards_with(self, name: str, rows: slice) -> list[tuple[str, int, int]]:
        """Returns the file, the first row and the end of each stored shard that has some of these rows."""
        entry = self.index[name]
        if "shards" in entry:
            return [
                (file, start, stop) for file, start, stop in entry["shards"] if start < rows.stop and stop > rows.start
            ]
        size = entry["rows_per_rank"]
        numbers = range(rows.start // size, math.ceil(rows.stop / size))
        return [(tensor_file(entry["first_rank"] + number), number * size, (number + 1) * size) for number in numbers]
