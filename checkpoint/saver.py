"""Saving checkpoints, in the background or not, with a checksum of each file, and pruning old ones.

safetensors' own writer makes a second copy of the file in memory, and holds the interpreter's lock while it does.
"""

import dataclasses
import datetime
import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.checkpoint.edges.files import flush, is_finite, move_into_place, partial_of, remove, staging
from isotrain.checkpoint.edges.format import (
    CHECKSUMS,
    Checksums,
    checksum,
    discard_checkpoint,
    folder_name,
    lane_file,
    list_checkpoints,
)
from isotrain.checkpoint.edges.tensor_files import Entry, encode_header
from isotrain.checkpoint.shards import INDEX, Index, build_index, first_row, tensor_file
from isotrain.common.errors import UserError, reason
from isotrain.configs.schema import CheckpointConfig
from isotrain.parallel.edges.tensors import local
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
