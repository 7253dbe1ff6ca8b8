"""What a checkpoint's folder holds, and reading it. Nothing in it is a pickle. See docs/checkpoints.md."""

import bisect
import dataclasses
import itertools
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.checkpoint.files import discard
from isotrain.checkpoint.shards import INDEX
from isotrain.checkpoint.state import RunState
from isotrain.configs.errors import UserError, reason
from isotrain.modeling.meta_model import HFModel, frozen_names, stored_tensors
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE = "state.json"
CHECKSUMS = "checksums.json"
ASSETS = "assets"

Checksums = dict[str, dict[str, int]]  # by the file's path in the checkpoint


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


@dataclass
class Checkpoint:
    """A checkpoint that has been found intact, with all that it holds besides its tensors and assets."""

    folder: Path
    state: RunState
    recipe: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]


class SavedLanes(Sequence[Any]):
    """The states of a checkpoint's lanes. A file is read when one of its lanes is first asked for."""

    def __init__(self, folder: Path, lanes_per_rank: list[int]) -> None:
        self.folder = folder.absolute()
        self.starts = [0, *itertools.accumulate(lanes_per_rank)]
        self.by_rank: dict[int, list[Any]] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[lane] for lane in range(len(self))[number]]
        lane = range(len(self))[number]
        rank = bisect.bisect_right(self.starts, lane) - 1
        if rank not in self.by_rank:
            self.by_rank[rank] = _read_json(self.folder / lane_file(rank))
        return self.by_rank[rank][lane - self.starts[rank]]


def lane_file(rank: int) -> str:
    return f"lanes-{rank:05}.json"


def folder_name(step: int) -> str:
    return f"global_step_{step}"


def list_checkpoints(parent: Path) -> dict[int, Path]:
    """Returns the checkpoints in a folder by their step, in rising order."""
    found = []
    for path in parent.glob("global_step_*"):
        match = re.fullmatch(r"global_step_(\d+)", path.name)
        if match:
            found.append((int(match[1]), path))
    return dict(sorted(found))


def newest_inside(folder: Path) -> Path | None:
    """Returns the newest checkpoint, given a run's folder or its folder of checkpoints."""
    checkpoints = list_checkpoints(folder / "checkpoints") or list_checkpoints(folder)
    if not checkpoints:
        return None
    return checkpoints[max(checkpoints)]


def newest_intact(parent: Path, world: World) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest intact checkpoint in a folder of them, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in reversed(world.on_main(lambda: list_checkpoints(parent)).values()):
        try:
            return read_checkpoint(path, world), damaged
        except Damaged as damage:
            log.warning(f"{damage} Falling back to the one before.")
            damaged.append(path)
    return None, damaged


def discard_checkpoint(folder: Path) -> None:
    """Deletes the files that a checkpoint lists as its own."""
    listed = {CHECKSUMS}
    with suppress(FileNotFoundError, ValueError, TypeError):
        listed.update(json.loads((folder / CHECKSUMS).read_bytes()))
    discard(folder, lambda path: str(path.relative_to(folder)) in listed)


def checksum(chunks: Iterable[bytes | memoryview]) -> dict[str, int]:
    """Returns a file's entry in checksums.json."""
    size = 0
    crc = 0
    for chunk in chunks:
        size += len(chunk)
        crc = zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def read_checkpoint(folder: Path, world: World) -> Checkpoint:
    """Checks every byte of a checkpoint, and reads its state. It raises `Damaged` on all ranks or on none."""
    fault = _find_damage(folder, world)
    if fault:
        raise Damaged(f"{folder} is damaged: {fault}.")
    stored, lanes_per_rank = world.on_main(lambda: _read_state(folder))
    state = RunState.from_json(stored["state"])
    if lanes_per_rank:
        state.lanes = SavedLanes(folder, lanes_per_rank)
    return Checkpoint(folder, state, stored["recipe"], stored["fingerprints"])


def _read_state(folder: Path) -> tuple[dict[str, Any], list[int]]:
    """Returns the content of state.json, and how many lanes each rank saved. Format 1 has its lanes in the former."""
    stored = _read_json(folder / STATE)
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format {stored['format_version']}, from a newer isotrain. Upgrade to read it.")
    if stored["format_version"] == 1:
        return stored, []
    return stored, _read_json(folder / INDEX)["lanes_per_rank"]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Can't read {path}: {reason(error)}.") from None


def _find_damage(folder: Path, world: World) -> str | None:
    """Says what is wrong with the files, if anything. The first rank reads their list, and all check a share."""
    fault = None
    shares: list[Checksums] = [{}] * world.size
    with world.sync_errors():
        try:
            if world.is_main:
                shares = _share_out(_read_checksums(folder), world.size)
        except Damaged as damage:
            fault = str(damage)
    share = world.scatter(shares)
    with world.sync_errors():
        try:
            _compare(folder, share)
        except Damaged as damage:
            fault = str(damage)
    return world.first(fault)


def _read_checksums(folder: Path) -> Checksums:
    with _reading(folder):
        listed: Checksums = json.loads((folder / CHECKSUMS).read_bytes())
        present = {path.name for path in folder.glob("*.safetensors")} | {STATE}
        unlisted = present - listed.keys()
    if unlisted:
        raise Damaged(f"{CHECKSUMS} doesn't list {min(unlisted)}")
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in listed):
        raise Damaged(f"{CHECKSUMS} can't be read")
    return listed


def _share_out(listed: Checksums, ranks: int) -> list[Checksums]:
    """The tensors come first, so that on the same layout a rank checks the file that it goes on to load."""
    names = sorted(listed, key=lambda name: (not name.endswith(".safetensors"), name))
    return [{name: listed[name] for name in names[rank::ranks]} for rank in range(ranks)]


def _compare(folder: Path, checksums: Checksums) -> None:
    with _reading(folder):
        for name, expected in checksums.items():
            if checksum(_chunks_of(folder / name)) != expected:
                raise Damaged(f"{name} is not as it was written")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Tells damage from a fault of the file system, which may pass and is no reason to give a checkpoint up."""
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, AttributeError, NotADirectoryError):
        raise Damaged(f"{CHECKSUMS} can't be read") from None
    except OSError as error:
        raise UserError(f"Can't read {error.filename or folder}: {reason(error)}.") from None


def _chunks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as stream:
        yield from iter(lambda: stream.read(4 * 2**20), b"")


def saved_files(
    state: RunState, recipe: dict[str, Any], fingerprints: dict[str, str], assets: dict[str, bytes]
) -> dict[str, bytes]:
    """Returns the files that a checkpoint holds besides its tensors, lanes and their lists, by their path in it."""
    stored = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe,
        "fingerprints": fingerprints,
        "state": dataclasses.replace(state, lanes=None).to_json(),
    }
    files = {f"{ASSETS}/{name}": content for name, content in assets.items()}
    files[STATE] = json.dumps(stored).encode()
    return files


def saved_tensors(lm: HFModel, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint holds. Frozen weights are left out, since they can be loaded again."""
    frozen = set(frozen_names(lm))
    tensors = {}
    for name, tensor in stored_tensors(lm).items():
        if name not in frozen:
            tensors[f"model.{name}"] = tensor.detach()
    for name, tensor in optimizer_state.items():
        tensors[f"optimizer.{name}"] = tensor
    return tensors
