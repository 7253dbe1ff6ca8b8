"""What a checkpoint's folder holds, and reading it. Nothing in it is a pickle. See docs/checkpoints.md."""

import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from isotrain.checkpoint.state import RunState as RunState  # the released name
from isotrain.configs.errors import UserError, reason
from isotrain.modeling.meta_model import HFModel, frozen_names, stored_tensors
from isotrain.parallel.sharding import local
from isotrain.parallel.world import World

FORMAT_VERSION = 2
STATE = "state.json"
CHECKSUMS = "checksums.json"
ASSETS = "assets"


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


@dataclass
class Checkpoint:
    """A checkpoint that has been found intact, with all that it holds besides its tensors and assets."""

    folder: Path
    state: RunState
    recipe: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]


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
    fault = world.first(_find_damage(folder, world))
    if fault:
        raise Damaged(f"{folder} is damaged: {fault}.")
    stored = json.loads((folder / STATE).read_bytes())
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format {stored['format_version']}, from a newer isotrain. Upgrade to read it.")
    state = RunState.from_json(stored["state"])
    return Checkpoint(folder, state, stored["recipe"], stored["fingerprints"])


def _find_damage(folder: Path, world: World) -> str | None:
    """Compares this rank's share of the files with their checksums, and says what is wrong, if anything."""
    fault = None
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes())
        present = {path.name for path in folder.glob("*.safetensors")} | {STATE}
        unlisted = present - listed.keys()
        if unlisted:
            fault = f"{CHECKSUMS} doesn't list {min(unlisted)}"
        for name in sorted(listed)[world.rank :: world.size]:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                return f"{CHECKSUMS} can't be read"
            if checksum(_chunks_of(folder / name)) != listed[name]:
                fault = f"{name} is not as it was written"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, AttributeError, NotADirectoryError):
        return f"{CHECKSUMS} can't be read"
    except OSError as error:  # perhaps a passing fault of the file system, which is no reason to give a checkpoint up
        raise UserError(f"Can't read {error.filename or folder}: {reason(error)}.") from None
    return fault


def _chunks_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as stream:
        yield from iter(lambda: stream.read(4 * 2**20), b"")


def saved_files(
    state: RunState, recipe: dict[str, Any], fingerprints: dict[str, str], assets: dict[str, bytes]
) -> dict[str, bytes]:
    """Returns the files that a checkpoint holds besides its tensors and checksums, by their path in it."""
    stored = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe,
        "fingerprints": fingerprints,
        "state": state.to_json(),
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


class Tensors:
    """A checkpoint's tensors, which can be read in any sharding."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reader = dcp.HuggingFaceStorageReader(str(folder))
        self.metadata = self.reader.read_metadata()
        self.reader.read_metadata = lambda: self.metadata  # type: ignore[method-assign]  # once, not for each load
        self.entries = cast(dict[str, Any], self.metadata.state_dict_metadata)
        self.shapes = {name: entry.size for name, entry in self.entries.items()}

    def read(self, name: str) -> Tensor:
        """Returns one full tensor."""
        tensor = torch.empty(self.shapes[name], dtype=self.entries[name].properties.dtype)
        self._load({name: tensor})
        return tensor

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Fills all of a run's tensors in place. Each rank reads only its own shards."""
        # torch's reader would pass over a tensor that either side lacks, so both sides are checked here.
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
        with warnings.catch_warnings(action="ignore"):  # torch takes no_dist for a mistake
            dcp.load(tensors, storage_reader=self.reader, no_dist=True)
