"""Saving checkpoints through torch's distributed checkpoint, in the background or not, and pruning old ones."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from isotrain.checkpoint.files import partial_of, remove
from isotrain.checkpoint.format import folder_name, list_checkpoints
from isotrain.checkpoint.writer import CheckpointWriter
from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import CheckpointConfig
from isotrain.parallel.sharding import local
from isotrain.parallel.world import World


class Saver:
    """Writes checkpoints into the folder `parent`, one at a time."""

    def __init__(self, parent: Path, config: CheckpointConfig, world: World) -> None:
        self.parent = parent
        self.config = config
        self.world = world
        self.group = dist.new_group(backend="gloo")  # its own, since training's collectives go on meanwhile
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.host_copies: dict[str, Tensor] = {}
        self.pending: Future[None] | None = None

    def save(self, step: int, tensors: dict[str, Tensor], files: dict[str, bytes], is_last: bool = False) -> None:
        """Saves a checkpoint. Every rank calls this, and the first rank's `files` are written beside the tensors."""
        self.wait()
        if self.config.save_async and not is_last:
            self.pending = self.thread.submit(self._write, step, self._copy_to_host(tensors), files)
        else:
            self._write(step, tensors, files)

    @property
    def has_failed(self) -> bool:
        """Whether the save in the background has ended with an error, which `wait` will raise."""
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        """Finishes the save in progress, and raises its error if it had one."""
        pending = self.pending
        self.pending = None
        if pending:
            pending.result()

    def close(self) -> None:
        """Lets the save in progress end, and frees the thread, the buffers and the process group.

        Unlike `wait` it doesn't raise that save's error, which would hide the error that is ending the run.
        """
        self.thread.shutdown()
        self.host_copies = {}
        if dist.is_initialized():
            with suppress(ValueError):  # the group is gone already
                dist.destroy_process_group(self.group)

    def _copy_to_host(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies the tensors to host buffers that are kept between saves. This is all that training waits for."""
        for name, tensor in tensors.items():
            if name not in self.host_copies:
                self.host_copies[name] = _empty_on_host(tensor)
            local(self.host_copies[name]).copy_(local(tensor), non_blocking=True)
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        return self.host_copies

    def _write(self, step: int, tensors: dict[str, Tensor], files: dict[str, bytes]) -> None:
        folder = self.parent / folder_name(step)
        writer = CheckpointWriter(folder, self.world.rank, files, after_publishing=lambda: self._prune(step))
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self.group)
        except dcp.CheckpointException as failures:  # raised on every rank, whichever failed
            error, _ = next(iter(failures.failures.values()))
            if not isinstance(error, OSError | UserError):
                raise
            if self.world.is_main:
                remove(partial_of(folder))
            message = f"Could not write {folder}: {reason(error)}."
            if isinstance(error, OSError):
                message += " Check its free space and permissions, and that every node sees it."
            raise UserError(f"{message} Earlier checkpoints are intact.") from None

    def _prune(self, newest: int) -> None:
        """Deletes the checkpoints before step `newest` that neither `keep_last` nor `keep_every` keeps."""
        checkpoints = list_checkpoints(self.parent)
        steps = [step for step in checkpoints if step <= newest]
        keep_every = self.config.keep_every
        for step in steps[: -self.config.keep_last]:
            is_kept = keep_every and step % keep_every == 0
            if not is_kept:
                remove(checkpoints[step])


def _empty_on_host(tensor: Tensor) -> Tensor:
    """Returns an empty tensor in host memory that is sharded as `tensor` is."""
    shard = local(tensor)
    empty = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda)
    if not isinstance(tensor, DTensor):
        return empty
    # This is the private constructor, since `from_local` would move the shard back to the mesh's device.
    return DTensor(empty, tensor._spec, requires_grad=False)
