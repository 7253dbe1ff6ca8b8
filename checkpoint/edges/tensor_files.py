"""Writes safetensors files a tensor at a time, in any order, so that no file is ever held in memory."""

import json
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain.common.errors import UserError

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
METADATA = "__metadata__"

Header = dict[str, Any]  # by key, a tensor's dtype and shape; and under METADATA, any text about the file


class Entry(NamedTuple):
    """Where and how one tensor is stored."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(path: str) -> Header:
    """Returns a file's header with its tensors in their stored order, and without their offsets."""
    with open(path, "rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        stored = json.loads(stream.read(length))
    header = {METADATA: stored.pop(METADATA, None)}
    for key in sorted(stored, key=lambda key: stored[key]["data_offsets"]):
        header[key] = {"dtype": stored[key]["dtype"], "shape": stored[key]["shape"]}
    return header


def entries_of(headers: dict[str, Header]) -> dict[str, Entry]:
    """Returns each tensor's entry by its key, given each file's header by its name."""
    entries = {}
    for file, header in headers.items():
        for key, fields in header.items():
            if key != METADATA:
                entries[key] = Entry(file, DTYPES[fields["dtype"]], tuple(fields["shape"]))
    return entries


def place_in(folder: Path, name: str) -> Path:
    """Returns the path for a new file, whose name came from a model's index or from a checkpoint."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"The model names a file outside its folder, {name}. Move it in, and mend the index.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def encode_header(entries: dict[str, Entry], metadata: dict[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """Returns the start of a file, and where each tensor's bytes then lie in it, in their order."""
    header: Header = {} if metadata is None else {METADATA: metadata}
    starts, end = {}, 0
    for key in sorted(entries, key=lambda key: -entries[key].dtype.itemsize):  # so that all are aligned
        entry, starts[key] = entries[key], end
        end += entry.nbytes
        header[key] = {"dtype": DTYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": [starts[key], end]}
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    return struct.pack("<Q", len(encoded)) + encoded, {key: 8 + len(encoded) + start for key, start in starts.items()}


class TensorFiles:
    """Starts the files with their headers. Each of the `entries` must then be written once."""

    def __init__(self, folder: Path, entries: dict[str, Entry], source_headers: dict[str, Header]) -> None:
        self.entries = entries
        self.places: dict[str, tuple[Path, int]] = {}
        keys_by_file: dict[str, list[str]] = {}
        for key, entry in entries.items():
            keys_by_file.setdefault(entry.file, []).append(key)
        for file, keys in keys_by_file.items():
            metadata = source_headers.get(file, {METADATA: {"format": "pt"}})[METADATA]
            header, offsets = encode_header({key: entries[key] for key in keys}, metadata)
            place_in(folder, file).write_bytes(header)
            self.places |= {key: (folder / file, offset) for key, offset in offsets.items()}

    def write(self, key: str, tensor: Tensor) -> None:
        """Writes a tensor, which is on the host and has its entry's type and shape."""
        assert (tensor.dtype, tensor.shape) == self.entries[key][1:], f"{key} is not as its header says"
        path, offset = self.places.pop(key)
        with open(path, "r+b") as stream:
            stream.seek(offset)
            stream.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
