"""Saving checkpoints, in the background or not, and pruning old ones."""

import dataclasses
import datetime
import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.checkpoint.files import move_into_place, partial_of, remove, staging
from isotrain.checkpoint.format import discard_checkpoint, folder_name, list_checkpoints
from isotrain.checkpoint.shards import Index, build_index, first_row
from isotrain.checkpoint.writer import write_rank, write_summary
from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import CheckpointConfig
from isotrain.parallel.tensors import local
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_FAILING_TOGETHER = datetime.timedelta(seconds=5)


class Saver:
    """Writes checkpoints into the folder `parent`, one at a time.

    The first rank calls `check_folder` before it changes anything there. That raises if the folder isn't this job's.
    """

    def __init__(
        self, parent: Path, config: CheckpointConfig, world: World, check_folder: Callable[[], None] = lambda: None
    ) -> None:
        self.parent = parent
        self.config = config
        self.device = world.device
        self.check_folder = check_folder
        self.group = dist.new_group(backend="gloo")  # its own, since training's collectives go on meanwhile
        self.world = dataclasses.replace(world, device=torch.device("cpu"), group=self.group)
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.host_copies: dict[str, Tensor] = {}
        self.pending: Future[None] | None = None
        self.pruning: Future[None] | None = None

    def save(
        self,
        step: int,
        tensors: dict[str, Tensor],
        files: dict[str, bytes],
        is_last: bool = False,
        lanes: Sequence[Any] = (),
    ) -> None:
        """Saves a checkpoint. Every rank calls this and writes its own shards and `lanes`. The first adds `files`."""
        self.wait()
        index = build_index(tensors)
        shards = {}
        for name, tensor in tensors.items():
            if first_row(index[name], self.world.rank) is not None:
                shards[name] = local(tensor)
        if self.config.save_async and not is_last:
            self.pending = self.thread.submit(self._write, step, self._copy_to_host(shards), index, lanes, files)
        else:
            self._write(step, shards, index, lanes, files)

    @property
    def has_failed(self) -> bool:
        """Whether the save in the background has ended with an error, which `wait` will raise."""
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        """Finishes the save in progress, and raises its error if it had one."""
        futures = (self.pending, self.pruning)
        self.pending = self.pruning = None
        for future in filter(None, futures):
            future.result()

    def wait_for_all_ranks(self) -> None:
        """Raises unless all ranks call this within a few seconds."""
        self.wait()
        if self.world.size > 1:
            dist.monitored_barrier(self.group, _FAILING_TOGETHER)

    def close(self) -> None:
        """Lets the save in progress end, and frees the thread, the buffers and the process group.

        Unlike `wait` it doesn't raise that save's error, which would hide the error that is ending the run.
        """
        self.thread.shutdown()
        self.host_copies = {}
        if dist.is_initialized():
            with suppress(ValueError):  # the group is gone already
                dist.destroy_process_group(self.group)

    def _copy_to_host(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies the shards to host buffers that are kept between saves. This is all that training waits for."""
        for name, shard in shards.items():
            if name not in self.host_copies:
                self.host_copies[name] = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda)
            self.host_copies[name].copy_(shard, non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return {name: self.host_copies[name] for name in shards}

    def _write(
        self, step: int, shards: dict[str, Tensor], index: Index, lanes: Sequence[Any], files: dict[str, bytes]
    ) -> None:
        world, folder = self.world, self.parent / folder_name(step)
        partial = partial_of(folder)
        with self._writing(folder):
            if world.is_main:
                self.check_folder()
                staging(folder)
        with self._writing(folder):
            checksums = write_rank(partial, world.rank, shards, index, lanes)
        written = world.gather_on_main((checksums, len(lanes)))
        with self._writing(folder):
            if world.is_main:
                write_summary(partial, written, index, files)
                self.check_folder()  # as late as can be, since the rename may replace another job's checkpoint
                move_into_place(partial, folder)
                log.info(f"Saved {folder}.")

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        """Ends a stage of a save. If any rank has failed in it, all raise, and the unfinished folder is deleted."""
        try:
            with self.world.sync_errors():
                try:
                    yield
                except OSError as error:
                    advice = "Check its free space and permissions, and that every node sees it"
                    raise UserError(f"{reason(error)}. {advice}") from None
        except UserError as error:
            with self.world.sync_errors(), suppress(OSError):
                if self.world.is_main:
                    self.check_folder()  # which is the better explanation, if it fails
                    remove(partial_of(folder))
            raise UserError(f"Could not write {folder}: {error}. Earlier checkpoints are intact.") from None

    def prune(self, newest: int, kept: Collection[int | None]) -> None:
        """Once step `newest` is on disk, deletes the older ones that neither `kept` nor the config keeps."""
        if self.world.is_main:
            self.pruning = self.thread.submit(self._prune, newest, kept)

    def _prune(self, newest: int, kept: Collection[int | None]) -> None:
        try:
            self.check_folder()
            checkpoints = list_checkpoints(self.parent)
            steps = [step for step in checkpoints if step <= newest and newest in checkpoints]
            for step in steps[: -self.config.keep_last]:
                if step not in kept and not (self.config.keep_every and step % self.config.keep_every == 0):
                    discard_checkpoint(checkpoints[step])
            for half_deleted in list(self.parent.glob(".global_step_*.deleted")):
                shutil.rmtree(half_deleted)
        except (OSError, UserError) as error:
            log.warning(f"Old checkpoints will be deleted later: {reason(error)}.")
