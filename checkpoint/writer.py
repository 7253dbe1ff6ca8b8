"""Writes a checkpoint's files through to the disk, and takes their checksums on the way.

safetensors' own writer makes a second copy of the file in memory, and holds the interpreter's lock while it does.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.checkpoint.files import flush, is_finite
from isotrain.checkpoint.format import CHECKSUMS, Checksums, checksum, lane_file
from isotrain.checkpoint.shards import INDEX, Index, first_row, tensor_file
from isotrain.checkpoint.tensor_files import Entry, encode_header
from isotrain.configs.errors import UserError


def write_rank(partial: Path, rank: int, shards: dict[str, Tensor], index: Index, lanes: Sequence[Any]) -> Checksums:
    """Writes one rank's part of a checkpoint into the unfinished folder."""
    checksums = _write_shards(partial, shards, index, rank)
    if lanes:
        checksums |= _write_files(partial, {lane_file(rank): json.dumps(list(lanes)).encode()})
    return checksums


def write_summary(partial: Path, written: list[tuple[Checksums, int]], index: Index, files: dict[str, bytes]) -> None:
    """Completes the folder with the files that describe the whole, given each rank's checksums and count of lanes."""
    full_index = {"tensors": index, "lanes_per_rank": [lane_count for _, lane_count in written]}
    checksums = _write_files(partial, files | {INDEX: json.dumps(full_index).encode()})
    for checksums_of_rank, _ in written:
        checksums |= checksums_of_rank
    _write_files(partial, {CHECKSUMS: json.dumps(checksums, indent=1).encode()})
    flush(partial)


def _write_shards(folder: Path, shards: dict[str, Tensor], index: Index, rank: int) -> Checksums:
    """Writes a rank's file of tensors, with the header that torch's `HuggingFaceStorageReader` reads."""
    if not shards:
        return {}
    sharding = {}
    for name, shard in shards.items():
        offsets = [first_row(index[name], rank)] + [0] * shard.ndim
        sharding[name] = {"saved_offsets": offsets[: shard.ndim]}
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(sharding)}
    return {tensor_file(rank): _write_file(folder / tensor_file(rank), _safetensors_chunks(shards, metadata))}


def _write_files(folder: Path, files: dict[str, bytes]) -> Checksums:
    """Writes small files, given by their paths in `folder`."""
    checksums = {}
    for name, content in files.items():
        if "/" in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        checksums[name] = _write_file(folder / name, [content])
    for parent in {(folder / name).parent for name in files} - {folder}:
        flush(parent)
    return checksums


def _safetensors_chunks(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """Yields a safetensors file in chunks: its header, and then each tensor's bytes."""
    header, offsets = encode_header({name: Entry("", x.dtype, x.shape) for name, x in tensors.items()}, metadata)
    yield header
    for name in offsets:
        tensor = tensors[name].cpu()
        if not is_finite(tensor):
            raise UserError(f"{name} is no longer finite. Resume with a lower train.optimizer.lr")
        yield tensor.reshape(-1).view(torch.uint8).numpy().data


def _write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, int]:
    """Writes a file through to the disk, and returns its checksum, which is taken as the chunks pass."""

    def written_chunks() -> Iterator[bytes | memoryview]:
        with open(path, "wb") as stream:
            for chunk in chunks:
                stream.write(chunk)
                yield chunk

    result = checksum(written_chunks())
    flush(path)
    return result
