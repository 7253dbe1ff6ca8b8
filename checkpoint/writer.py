"""The storage writer that torch's distributed checkpoint saves through."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from isotrain.checkpoint.files import flush, is_finite, partial_of, publish, staging
from isotrain.checkpoint.format import CHECKSUMS, checksum
from isotrain.configs.errors import UserError

_SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class CheckpointWriter(dcp.StorageWriter):
    """Writes one safetensors file for each rank, in the layout that torch's `HuggingFaceStorageReader` reads.

    torch's own writer makes a second copy of the file in memory, holds the interpreter's lock while it does, and has
    no checksums. The planner still decides who writes what, so replicas are written once.
    """

    def __init__(self, folder: Path, rank: int, files: dict[str, bytes], after_publishing: Callable[[], None]) -> None:
        self.folder = folder
        self.partial = partial_of(folder)
        self.file_name = f"rank-{rank:05}.safetensors"
        self.files = files
        self.after_publishing = after_publishing

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Makes the folder to write into. It runs on the first rank, before any rank writes."""
        staging(self.folder)
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Writes this rank's file, and passes its checksum on to `finish`."""
        shards = {}
        offsets = {}
        for item in plan.items:
            shard = planner.resolve_data(item)
            assert isinstance(shard, Tensor) and item.tensor_data is not None
            if shard.numel():
                shards[item.index.fqn] = shard
                offsets[item.index.fqn] = {"saved_offsets": list(item.tensor_data.chunk.offsets)}

        checksums = {}
        if shards:
            metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
            chunks = _safetensors_chunks(shards, metadata)
            checksums[self.file_name] = _write_file(self.partial / self.file_name, chunks)
        done: Any = torch.futures.Future()
        done.set_result([WriteResult(dcp.metadata.MetadataIndex(self.file_name), 0, checksums)])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Adds the other files and publishes the folder. It runs on the first rank, once all ranks have flushed."""
        checksums = {}
        for (result,) in results:
            checksums.update(result.storage_data)
        for name, content in self.files.items():
            (self.partial / name).parent.mkdir(parents=True, exist_ok=True)
            checksums[name] = _write_file(self.partial / name, [content])
        (self.partial / CHECKSUMS).write_text(json.dumps(checksums, indent=1))
        publish(self.partial, self.folder)
        self.after_publishing()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """There is nothing to set up."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """There is nothing to reset, since a writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _safetensors_chunks(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """Yields a safetensors file in chunks: the header's length, the header, and then each tensor's bytes."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # widest first, so that all are aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.nbytes
        header[name] = {"dtype": _SAFETENSORS_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield struct.pack("<Q", len(encoded)) + encoded

    for name in names:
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
