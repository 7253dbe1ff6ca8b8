"""How a checkpoint's tensors are written and read, in any sharding. docs/runs.md has the format.

Each rank writes one safetensors file with its own rows of every tensor. Every rank works out for itself which file has
which rows, and an index tells readers. torch's distributed checkpoint would gather every rank's plan and compare the
shards in pairs, and on loading have every rank read every header.
"""

import dataclasses
import datetime
import itertools
import json
import logging
import math
import re
import shutil
import uuid
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from isotrain.checkpoint.edges import files
from isotrain.common.errors import UserError, reason
from isotrain.configs.schema import CheckpointConfig
from isotrain.parallel.edges.tensors import cutting_dimensions, local, local_rows, rows_at
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

INDEX, STATE, CHECKSUMS = "index.json", "state.json", "checksums.json"
_FAILING_TOGETHER = datetime.timedelta(seconds=5)

Index = dict[str, dict[str, Any]]  # each tensor's shape and dtype, with first_rank and rows_per_rank or else shards
Shard = tuple[str, int, int]  # a file, and the first row and the end of what it holds of a tensor
Checksums = dict[str, dict[str, int]]  # by the file's path in the checkpoint


def folder_name(step: int) -> str:
    return f"global_step_{step}"


def tensor_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def lane_file(rank: int) -> str:
    return f"lanes-{rank:05}.json"


def list_checkpoints(parent: Path) -> dict[int, Path]:
    """Returns the checkpoints in a folder by their step, in rising order."""
    matches = [re.fullmatch(r"global_step_(\d+)", path.name) for path in parent.glob("global_step_*")]
    return dict(sorted((int(match[1]), parent / match[0]) for match in matches if match))


def build_index(tensors: dict[str, Tensor], rank: int) -> tuple[Index, dict[str, int]]:
    """Decides who writes each tensor, and also returns the first row of each that `rank` writes.

    Replicas share the tensors out, so that each is written once.
    """
    index: Index = {}
    first_rows, own_file = {}, tensor_file(rank)
    lists: dict[Any, list[Shard]] = {}  # most stacks of experts have the same one
    bytes_by_replica: Counter[int] = Counter()
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].numel(), item[0])):
        cuts, replica = [], 0
        if isinstance(tensor, DTensor):
            cuts = [tensor.device_mesh.size(dimension) for dimension in cutting_dimensions(tensor)]
            replica = min(range(tensor.device_mesh.size() // math.prod(cuts)), key=bytes_by_replica.__getitem__)
            bytes_by_replica[replica] += tensor.numel() * tensor.element_size()
        writers = range(replica * math.prod(cuts), (replica + 1) * math.prod(cuts))
        shape = list(tensor.shape)
        rows = shape[0] if shape else 1
        index[name] = {"shape": shape, "dtype": files.DTYPE_NAMES[tensor.dtype]}
        if isinstance(tensor, DTensor) and len(writers) > max(cuts, default=1):  # cut twice, so rows aren't in order
            layout = (rows, tensor.device_mesh, replica)
            index[name]["shards"] = lists[layout] = lists.get(layout) or _list_shards(tensor, writers)
            first_row = next((start for file, start, _ in lists[layout] if file == own_file), rows)
        else:
            index[name] |= {"first_rank": writers[0], "rows_per_rank": math.ceil(rows / len(writers))}
            first_row = (rank - writers[0]) * index[name]["rows_per_rank"]
        if 0 <= first_row < rows and all(shape):
            first_rows[name] = first_row
    return index, first_rows


def _list_shards(tensor: DTensor, writers: range) -> list[Shard]:
    coordinates = itertools.product(*map(range, tensor.device_mesh.shape))  # in the order of the ranks
    rows_by_rank = {rank: rows_at(tensor, coordinate) for rank, coordinate in zip(writers, coordinates, strict=False)}
    return [(tensor_file(rank), rows.start, rows.stop) for rank, rows in rows_by_rank.items() if rows.stop > rows.start]


class Saver:
    """Writes checkpoints into the folder `parent`, one at a time, in the background or not.

    The first rank calls `check_folder` before it changes anything there. That raises if the folder isn't this job's.
    """

    def __init__(
        self, parent: Path, config: CheckpointConfig, world: World, check_folder: Callable[[], None] = lambda: None
    ) -> None:
        self.parent, self.config, self.check_folder = parent, config, check_folder
        self.device = world.device
        self.group = dist.new_group(backend="gloo")  # its own, since training's collectives go on meanwhile
        self.world = dataclasses.replace(world, device=torch.device("cpu"), group=self.group)
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.host_copies: dict[str, Tensor] = {}
        self.jobs: list[Future[None]] = []  # that the thread has been given since the last `wait`

    def save(
        self,
        step: int,
        tensors: dict[str, Tensor],
        small: files.Files,
        is_last: bool = False,
        lanes: Sequence[Any] = (),
    ) -> None:
        """Every rank calls this, and writes its own shards and `lanes`. The first adds the `small` files."""
        self.wait()
        index, first_rows = build_index(tensors, self.world.rank)
        shards = {name: local(tensor) for name, tensor in tensors.items() if name in first_rows}
        folder, world = self.parent / folder_name(step), self.world

        def write(shards: dict[str, Tensor]) -> None:
            with self._writing(folder):
                if world.is_main:
                    self.check_folder()
                    files.staging(folder)
            with self._writing(folder):
                checksums = write_rank(files.partial_of(folder), world.rank, shards, first_rows, lanes)
            written = world.gather_on_main((checksums, len(lanes)))
            with self._writing(folder):
                if world.is_main:
                    write_summary(files.partial_of(folder), written, index, small)
                    self.check_folder()  # as late as can be, since the rename may replace another job's checkpoint
                    files.move_into_place(folder)
                    log.info(f"Saved {folder}.")

        if self.config.save_async and not is_last:
            self.jobs.append(self.thread.submit(write, self._copy_to_host(shards)))
        else:
            write(shards)

    def _copy_to_host(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies the shards to host buffers that are kept between saves. This is all that training waits for."""
        for name, shard in shards.items():
            if name not in self.host_copies:
                self.host_copies[name] = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda)
            self.host_copies[name].copy_(shard, non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return {name: self.host_copies[name] for name in shards}

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        """Ends a stage of a save. If any rank has failed in it, all raise, and the unfinished folder is deleted."""
        try:
            with self.world.sync_errors():
                try:
                    yield
                except OSError as error:
                    raise UserError(reason(error)) from None
        except UserError as error:
            with self.world.sync_errors(), suppress(OSError):
                if self.world.is_main:
                    self.check_folder()  # which is the better explanation, if it fails
                    files.remove(files.partial_of(folder))
            raise UserError(f"Could not write {folder}: {error}. Earlier checkpoints are intact.") from None

    def prune(self, newest: int, kept: Collection[int | None]) -> None:
        """Once step `newest` is on disk, deletes the older ones that neither `kept` nor the config keeps."""
        if self.world.is_main:
            self.jobs.append(self.thread.submit(self._prune, newest, kept))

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

    @property
    def has_failed(self) -> bool:
        """Whether the save in the background has ended with an error, which `wait` will raise."""
        return any(job.done() and job.exception() for job in self.jobs)

    def wait(self) -> None:
        """Finishes the save in progress, and raises its error if it had one."""
        jobs, self.jobs = self.jobs, []
        for job in jobs:
            job.result()

    def wait_for_all_ranks(self) -> None:
        """Raises unless all ranks call this within a few seconds."""
        self.wait()
        options = dist.BarrierOptions()  # `monitored_barrier` would hold only the first rank to its time-out
        options.timeout = _FAILING_TOGETHER
        self.group.barrier(options).wait()

    def close(self) -> None:
        """Lets the save in progress end. Raising its error would hide the one that is ending the run."""
        self.thread.shutdown()
        self.host_copies = {}
        if dist.is_initialized():
            with suppress(ValueError):  # the group is gone already
                dist.destroy_process_group(self.group)


def write_rank(
    folder: Path, rank: int, shards: dict[str, Tensor], first_rows: dict[str, int], lanes: Sequence[Any]
) -> Checksums:
    """Writes one rank's files. The header says where each shard lies, for torch's `HuggingFaceStorageReader`."""
    checksums = _write_small(folder, {lane_file(rank): json.dumps(list(lanes)).encode()} if lanes else {})
    if not shards:
        return checksums
    offsets = {name: {"saved_offsets": ([first_rows[name]] + [0] * x.ndim)[: x.ndim]} for name, x in shards.items()}
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
    file = files.TensorFile(folder / tensor_file(rank), shards, metadata)

    def written_chunks() -> Iterator[bytes | memoryview]:
        yield file.header
        with open(file.path, "r+b") as stream:
            for name in list(file.unwritten):
                shard = shards[name].cpu()
                if not files.is_finite(shard):
                    raise UserError(f"{name} is no longer finite. Resume with a lower train.optimizer.lr")
                yield file.write(stream, name, shard)
        files.flush(file.path)

    return {file.path.name: _checksum(written_chunks())} | checksums


def write_summary(folder: Path, written: list[tuple[Checksums, int]], index: Index, small: files.Files) -> None:
    """Adds the files that describe the whole, given each rank's checksums and count of lanes."""
    full_index = {"tensors": index, "lanes_per_rank": [lane_count for _, lane_count in written]}
    checksums = _write_small(folder, small | {INDEX: json.dumps(full_index).encode()})
    for checksums_of_rank, _ in written:
        checksums |= checksums_of_rank
    _write_small(folder, {CHECKSUMS: json.dumps(checksums, indent=1).encode()})


def _write_small(folder: Path, small: files.Files) -> Checksums:
    files.write_files(folder, small)
    files.flush(*(folder / name for name in small), *{(folder / name).parent for name in small} - {folder})
    return {name: _checksum([content]) for name, content in small.items()}


def _checksum(chunks: Iterable[bytes | memoryview]) -> dict[str, int]:
    size = crc = 0
    for chunk in chunks:
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def discard_checkpoint(folder: Path) -> None:
    """Deletes a checkpoint. Files that it doesn't list as its own are moved beside it first."""
    listed, kept = {CHECKSUMS}, f"{folder.name}.kept-{uuid.uuid4().hex[:6]}"
    with suppress(FileNotFoundError, ValueError, TypeError):
        listed.update(json.loads((folder / CHECKSUMS).read_bytes()))
    for path in [] if folder.is_symlink() else sorted(folder.rglob("*")):
        if (path.is_symlink() or not path.is_dir()) and (name := str(path.relative_to(folder))) not in listed:
            log.info(f"Moved {path} to {path.rename(files.place_in(folder.parent, f'{kept}/{name}'))}.")
    files.remove(folder)


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


def check_intact(folder: Path, world: World) -> None:
    """Checks every byte, of which each rank reads a share. It raises `Damaged` on all ranks or on none."""
    faults: list[str] = []

    @contextmanager
    def noting_damage() -> Iterator[None]:
        with world.sync_errors():
            try:
                yield
            except FileNotFoundError as error:
                faults.append(f"{Path(error.filename).name} is missing")
            except (ValueError, AttributeError, NotADirectoryError):
                faults.append(f"{CHECKSUMS} doesn't list its files")
            except OSError as error:  # such a fault may pass, and is no reason to give a checkpoint up
                raise UserError(f"Can't read {error.filename or folder}: {reason(error)}.") from None

    shares: list[Checksums] = [{}] * world.size
    with noting_damage():
        if world.is_main:
            shares = share_checksums(folder, world.size)
    share = world.scatter(shares)
    with noting_damage():
        for name, expected in share.items():
            with open(folder / name, "rb") as stream:
                if _checksum(iter(lambda: stream.read(4 * 2**20), b"")) != expected:
                    faults.append(f"{name} is not as it was written")
    if fault := world.first(faults[0] if faults else None):
        raise Damaged(f"{folder} is damaged: {fault}.")


def share_checksums(folder: Path, ranks: int) -> list[Checksums]:
    """The tensors come first, so that on the same layout a rank checks the file that it goes on to load."""
    listed: Checksums = json.loads((folder / CHECKSUMS).read_bytes())
    unlisted = {STATE, *(path.name for path in folder.glob("*.safetensors"))} - listed.keys()
    if unlisted or any(Path(name).is_absolute() or ".." in Path(name).parts for name in listed):
        raise ValueError
    names = sorted(listed, key=lambda name: (not name.endswith(".safetensors"), name))
    return [{name: listed[name] for name in names[rank::ranks]} for rank in range(ranks)]


class Tensors:
    """A checkpoint's tensors, which can be read in any sharding."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lanes_per_rank: list[int] = []  # format 1 has its lanes in its state
        if (folder / INDEX).exists():
            stored = files.read_json(folder / INDEX)
            self.index: Index = stored["tensors"]
            self.lanes_per_rank = stored["lanes_per_rank"]
        else:
            from isotrain.checkpoint.options.migrate import index_from_headers

            self.index = index_from_headers(folder)
        self.shapes = {name: torch.Size(entry["shape"]) for name, entry in self.index.items()}
        self._offsets: dict[str, dict[str, int]] = {}  # by file, where each of its tensors starts

    def read(self, name: str) -> Tensor:
        """Returns one full tensor."""
        tensor = torch.empty(self.shapes[name], dtype=files.DTYPES[self.index[name]["dtype"]])
        self.restore({name: tensor})
        return tensor

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Fills tensors in place. A rank opens only the files that hold rows of its own shards."""
        reads: dict[str, list[tuple[str, int, Tensor]]] = defaultdict(list)  # by file: a name, a row there, a target
        for name, tensor in tensors.items():
            if self.shapes.get(name) != tensor.shape:
                found = f"has shape {list(self.shapes[name])}" if name in self.shapes else "is missing"
                raise self.another_model(f"{name} {found}, and should be {list(tensor.shape)}")
            target = torch.atleast_1d(local(tensor))  # a scalar counts as one row
            rows = local_rows(tensor) if tensor.ndim else slice(0, 1)
            for file, start, stop in self._shards_with(name, rows) if target.numel() else []:
                first, last = max(start, rows.start), min(stop, rows.stop)
                reads[file].append((name, first - start, target[first - rows.start : last - rows.start]))
        for file, parts in reads.items():
            try:
                self._read_parts(file, parts)
            except (OSError, ValueError) as error:
                raise UserError(f"Can't read {self.folder / file}: {reason(error)}.") from None

    def _shards_with(self, name: str, rows: slice) -> list[Shard]:
        entry = self.index[name]
        if "shards" in entry:
            return [shard for shard in entry["shards"] if shard[1] < rows.stop and shard[2] > rows.start]
        size = entry["rows_per_rank"]
        numbers = range(rows.start // size, math.ceil(rows.stop / size))
        return [(tensor_file(entry["first_rank"] + number), number * size, (number + 1) * size) for number in numbers]

    def _read_parts(self, file: str, parts: list[tuple[str, int, Tensor]]) -> None:
        if file not in self._offsets:
            header, start = files.read_header(self.folder / file)
            self._offsets[file] = {x: start + header[x]["data_offsets"][0] for x in header if x != files.METADATA}
        with open(self.folder / file, "rb") as stream:
            for name, row, target in parts:
                dtype = files.DTYPES[self.index[name]["dtype"]]
                is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
                stored = target if is_direct else torch.empty(target.shape, dtype=dtype)
                stream.seek(self._offsets[file][name] + row * stored[0].nbytes)
                if stream.readinto(files.bytes_of(stored)) != stored.nbytes:
                    raise ValueError(f"it ends within {name}")
                target.copy_(stored)

    def another_model(self, fault: str) -> UserError:
        return UserError(
            f"{self.folder} belongs to another model: {fault}. Use the model settings that it was trained with. "
            "To change them, or to add a chat template's tokens, start a new run from its `isotrain export`."
        )
