"""Writing checkpoints through torch's distributed checkpoint, in the background or not."""

import json
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from isotrain.checkpoint.files import flush, is_finite, partial_of, publish, remove, staging
from isotrain.checkpoint.format import CHECKSUMS, checksum, folder_name, list_checkpoints
from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import CheckpointConfig
from isotrain.parallel.sharding import local
from isotrain.parallel.world import World

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Saver:
    def __init__(self, parent: Path, config: CheckpointConfig, world: World) -> None:
        self.parent, self.config, self.world = parent, config, world
        self.group = dist.new_group(backend="gloo")  # its own, since training's collectives go on meanwhile
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.copies: dict[str, Tensor] = {}
        self.pending: Future[None] | None = None

    def save(self, step: int, tensors: dict[str, Tensor], files: dict[str, bytes], is_last: bool = False) -> None:
        """Every rank calls this. The first rank's `files` are written beside the tensors."""
        self.wait()
        if self.config.save_async and not is_last:
            self.pending = self.thread.submit(self._write, step, self._stage(tensors), files)
        else:
            self._write(step, tensors, files)

    @property
    def has_failed(self) -> bool:
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        """Finish the save in progress, and raise its error if it had one."""
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def _stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy to host buffers that are kept between saves. This is all that training waits for."""
        for name, tensor in tensors.items():
            if name not in self.copies:
                self.copies[name] = _host_twin(tensor)
            local(self.copies[name]).copy_(local(tensor), non_blocking=True)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        return self.copies

    def _write(self, step: int, tensors: dict[str, Tensor], files: dict[str, bytes]) -> None:
        folder = self.parent / folder_name(step)
        try:
            writer = _Writer(folder, self.world.rank, files, lambda: self._prune(step))
            dcp.save(tensors, storage_writer=writer, process_group=self.group)
        except dcp.CheckpointException as failures:  # raised on every rank, whichever failed
            error, _ = next(iter(failures.failures.values()))
            if not isinstance(error, OSError | UserError):
                raise
            if self.world.is_main:
                remove(partial_of(folder))
            remedy = (
                " Check its free space and permissions, and that every node sees it."
                if isinstance(error, OSError)
                else ""
            )
            raise UserError(
                f"Could not write {folder}: {reason(error)}.{remedy} Earlier checkpoints are intact."
            ) from None

    def _prune(self, newest: int) -> None:
        every = self.config.keep_every
        older = {step: path for step, path in list_checkpoints(self.parent).items() if step <= newest}
        for step in list(older)[: -self.config.keep_last]:
            if not every or step % every:
                remove(older[step])


def _host_twin(tensor: Tensor) -> Tensor:
    shard = local(tensor)
    twin = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda)
    # The private constructor, since `from_local` would move the shard back to the mesh's device.
    return DTensor(twin, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else twin


class _Writer(dcp.StorageWriter):
    """One safetensors file for each rank, in the layout that torch's `HuggingFaceStorageReader` reads.

    torch's own writer makes a second copy of the file in memory, holds the interpreter's lock while it does, and has
    no checksums. The planner still decides who writes what, so replicas are written once.
    """

    def __init__(self, folder: Path, rank: int, files: dict[str, bytes], after_publishing: Any) -> None:
        self.folder, self.partial, self.files, self.after_publishing = (
            folder,
            partial_of(folder),
            files,
            after_publishing,
        )
        self.name = f"rank-{rank:05}.safetensors"

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        staging(self.folder)  # on the first rank, before any rank writes
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        pieces: dict[str, Any] = {item.index.fqn: (item, planner.resolve_data(item)) for item in plan.items}
        pieces = {name: piece for name, piece in pieces.items() if piece[1].numel()}
        written = {self.name: _write_file(self.partial / self.name, _safetensors(pieces))} if pieces else {}
        done: Any = torch.futures.Future()
        done.set_result([WriteResult(dcp.metadata.MetadataIndex(self.name), 0, written)])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """On the first rank, once every rank has flushed its file."""
        sums = {name: entry for (result,) in results for name, entry in result.storage_data.items()}
        for name, content in self.files.items():
            (self.partial / name).parent.mkdir(parents=True, exist_ok=True)
            sums[name] = _write_file(self.partial / name, [content])
        (self.partial / CHECKSUMS).write_text(json.dumps(sums, indent=1))
        publish(self.partial, self.folder)
        self.after_publishing()

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Nothing to set up."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """A writer serves one save."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _safetensors(pieces: dict[str, Any]) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece: the header's length, the header, then the tensors' bytes, widest first."""
    names = sorted(pieces, key=lambda name: -pieces[name][1].element_size())
    offsets = {name: {"saved_offsets": list(item.tensor_data.chunk.offsets)} for name, (item, _) in pieces.items()}
    header: dict[str, Any] = {
        "__metadata__": {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
    }
    at = 0
    for name in names:
        tensor = pieces[name][1]
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [at, at + tensor.nbytes],
        }
        at += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        tensor = pieces[name][1].cpu()
        if not is_finite(tensor):
            raise UserError(f"{name} is no longer finite. Resume with a lower train.optimizer.lr")
        yield tensor.reshape(-1).view(torch.uint8).numpy().data


def _write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, int]:
    with open(path, "wb") as stream:
        result = checksum(chunk for chunk in chunks if stream.write(chunk))
    flush(path)
    return result
