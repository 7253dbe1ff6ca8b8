"""What a checkpoint's folder holds, and reading it. Nothing in it is a pickle. See docs/checkpoints.md."""

import json
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from isotrain.configs.errors import UserError, reason
from isotrain.modeling.meta_model import HFModel, stored_tensors
from isotrain.parallel.world import World

FORMAT_VERSION = 1
STATE, CHECKSUMS, ASSETS = "state.json", "checksums.json", "assets"


class Damaged(UserError):
    pass


@dataclass
class RunState:
    """All that a run needs to go on, besides its tensors. Random state is derived from the seed and the step."""

    step: int = 0
    epoch_progress: int = 0  # the data consumed, in units of which ONE_EPOCH make an epoch
    skipped: int = 0  # steps in a row with a non-finite gradient
    counts: Counter[str] = field(default_factory=Counter)
    lanes: list[dict[str, Any]] | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "ticks": self.epoch_progress,
            "skipped": self.skipped,
            "counts": self.counts,
            "lanes": self.lanes,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["step"], stored["ticks"], stored["skipped"], Counter(stored["counts"]), stored["lanes"])

    @property
    def ticks(self) -> int:  # the released name
        return self.epoch_progress


@dataclass
class Checkpoint:
    folder: Path
    state: RunState
    recipe: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]


def folder_name(step: int) -> str:
    return f"global_step_{step}"


def list_checkpoints(parent: Path) -> dict[int, Path]:
    """By step, in rising order."""
    matches = [(re.fullmatch(r"global_step_(\d+)", path.name), path) for path in parent.glob("global_step_*")]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def checksum(chunks: Iterable[bytes | memoryview]) -> dict[str, int]:
    size = crc = 0
    for chunk in chunks:
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def read_checkpoint(folder: Path, world: World) -> Checkpoint:
    """Check every byte, with the files shared out among the ranks. Raises `Damaged` on all or none."""
    fault = None
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes())
        present = {str(x.relative_to(folder)) for x in folder.glob("*.safetensors")} | {STATE}
        if unlisted := present - listed.keys():
            fault = f"{CHECKSUMS} doesn't list {min(unlisted)}"
        for name in sorted(listed)[world.rank :: world.size]:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(name)
            with open(folder / name, "rb") as stream:
                if checksum(iter(lambda: stream.read(1 << 22), b"")) != listed[name]:
                    fault = f"{name} is not as it was written"
    except FileNotFoundError as error:
        fault = f"{Path(error.filename).name} is missing"
    except (ValueError, AttributeError, NotADirectoryError):
        fault = f"{CHECKSUMS} can't be read"
    except OSError as error:  # perhaps a passing fault of the file system, which is no reason to give a checkpoint up
        raise UserError(f"Can't read {error.filename or folder}: {reason(error)}.") from None
    if fault := world.first(fault):
        raise Damaged(f"{folder} is damaged: {fault}.")
    stored = json.loads((folder / STATE).read_bytes())
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format {stored['format_version']}, from a newer isotrain. Upgrade to read it.")
    state = RunState.from_json(stored["state"])
    return Checkpoint(folder, state, stored["recipe"], stored["fingerprints"])


def saved_tensors(lm: HFModel, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """What trains, and buffers. Frozen weights come from the source model again."""
    frozen = {name for name, parameter in lm.named_parameters() if not parameter.requires_grad}
    weights = {f"model.{name}": tensor.detach() for name, tensor in stored_tensors(lm).items() if name not in frozen}
    return weights | {f"optimizer.{name}": tensor for name, tensor in optimizer_state.items()}


class Tensors:
    """A checkpoint's tensors, to be read in any sharding."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reader = dcp.HuggingFaceStorageReader(str(folder))
        self.metadata = self.reader.read_metadata()
        self.reader.read_metadata = lambda: self.metadata  # type: ignore[method-assign]  # once, not for each load
        self.entries = cast(dict[str, Any], self.metadata.state_dict_metadata)
        self.shapes = {name: entry.size for name, entry in self.entries.items()}

    def fill(self, tensors: dict[str, Tensor], is_all: bool = False) -> None:
        """Each rank reads its own rows. The reader would pass over a tensor that either side lacks."""
        faults = [
            f"{name} {f'has shape {list(self.shapes[name])}' if name in self.shapes else 'is missing'}, "
            f"and should be {list(tensor.shape)}"
            for name, tensor in tensors.items()
            if self.shapes.get(name) != tensor.shape
        ]
        trained = [name for name in self.shapes if name.startswith("optimizer.")] if is_all else []
        faults += [f"this one has no place for {name}" for name in trained if name not in tensors]
        if faults:
            raise UserError(
                f"{self.folder} belongs to another model: {faults[0]}. Use the model settings that it was trained "
                "with. To change them, or to add a chat template's tokens, start a new run from its `isotrain export`."
            )
        with warnings.catch_warnings(action="ignore"):  # it takes no_dist for a mistake
            dcp.load(tensors, storage_reader=self.reader, no_dist=True)

    def read(self, name: str) -> Tensor:
        tensor = torch.empty(self.shapes[name], dtype=self.entries[name].properties.dtype)
        self.fill({name: tensor})
        return tensor
