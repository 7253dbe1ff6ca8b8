"""What a checkpoint holds, and reading it. Nothing in it is a pickle. See docs/checkpoints.md."""

import bisect
import itertools
import json
import logging
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from isotrain.checkpoint.edges.files import discard
from isotrain.checkpoint.shards import INDEX
from isotrain.common.errors import UserError, reason
from isotrain.common.metrics_file import Line
from isotrain.data.edges.decisions import Decisions
from isotrain.modeling.edges.meta_model import HFModel, frozen_names, stored_tensors
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
STATE = "state.json"
CHECKSUMS = "checksums.json"
ASSETS = "assets"

Checksums = dict[str, dict[str, int]]  # by the file's path in the checkpoint


@dataclass
class Health:
    """It is a part of the run's state. Only a run's end is judged, so a spike that passes never stops one."""

    recent: list[float] = field(default_factory=list)  # the last five losses
    first: float = 0.0
    lowest: float = 0.0  # of their medians
    steps_over: int = 0  # in a row, whose loss was past the limit
    has_diverged: bool = False
    has_learned: bool = False
    good_step: int | None = None  # of the newest checkpoint whose weights gave a usual loss
    good_loss: float = 0.0  # that loss, or else the first

    def note(self, line: Line, floor: float | None) -> None:
        """A cross-entropy has a `floor`, which no working model's exceeds. Another loss has only its first value."""
        has_advantages = line.get("flat_share") != 1 or "teacher_kl" in line
        self.has_learned |= 0 < line["grad_norm"] < math.inf and has_advantages
        loss = line["loss"]
        if not math.isfinite(loss) or "completion_length" in line:  # the loss of RL says nothing of the model
            return
        if not self.recent:
            self.first = self.lowest = self.good_loss = loss
        self.recent = [*self.recent[-4:], loss]
        self.lowest = min(self.lowest, statistics.median(self.recent))
        limit = 10 * max(abs(self.first), 1)
        if floor is not None:
            limit = max(floor, 1.5 * self.lowest)
        self.steps_over = self.steps_over + 1 if loss > limit else 0
        self.has_diverged = self.steps_over >= (3 if loss > self.first else 20) or loss > 5 * limit

    def judge_checkpoint(self, step: int) -> None:
        """It is good if the latest loss is near the lowest, or below that of the good one before it."""
        loss = self.recent[-1] if self.recent else 0.0
        if loss <= max(self.good_loss, self.lowest + max(1, abs(self.lowest) / 4)):
            self.good_step, self.good_loss = step, loss

    def check(self, checkpoints: dict[int, Path]) -> None:
        """Raises if the model as it is now is no result."""
        if self.has_diverged:
            raise UserError(
                f"The run has diverged: its loss went from {self.lowest:.3g} to {self.recent[-1]:.3g}, so it has no "
                f"export. {self.advice(checkpoints)}"
            )
        if not self.has_learned:
            raise UserError(
                "The run has learned nothing, since no step had a gradient to follow. In RL, that is so when every "
                "reward is None, or the completions of each prompt all get the same one: see completions.jsonl."
            )

    def advice(self, checkpoints: dict[int, Path]) -> str:
        good = [path for step, path in checkpoints.items() if step <= (self.good_step or 0)]
        if not good:
            return "It has no checkpoint from before that. Start afresh with a lower train.optimizer.lr."
        return f"The last good checkpoint is {good[-1]}. Export it, or go on from it with a lower train.optimizer.lr."


class Position(NamedTuple):
    """A point in a run, in the units of each of its three limits."""

    step: int = 0
    epoch_progress: int = 0
    total_tokens: int = 0


@dataclass
class Best:
    """The best of the steps that have been evaluated."""

    metric: str
    value: float
    step: int
    fingerprint: str  # of what was measured: the metric, its direction, and the evaluation data
    evaluations_since: int = 0


@dataclass
class RunState:
    """All that a run needs to go on, besides its tensors. Random state is derived from the seed and the step."""

    step: int = 0
    epoch_progress: int = 0  # the data consumed, in units of which ONE_EPOCH make an epoch
    skipped: int = 0  # steps in a row with a non-finite gradient
    counts: Counter[str] = field(default_factory=Counter)
    lanes: Sequence[dict[str, Any]] | None = None
    decisions: Decisions = field(default_factory=Decisions)
    total_tokens: int = 0  # trained on in all steps
    schedule_start: Position = field(default_factory=Position)  # where `reset_schedule` last restarted the schedule
    best: Best | None = None
    kept_steps: list[int] = field(default_factory=list)  # that were the best under another recipe, and are never pruned
    health: Health = field(default_factory=Health)
    awaits_evaluation: bool = False  # a step is saved before it is evaluated
    unlogged: dict[str, list[Line]] = field(default_factory=dict)  # by file, the lines that weren't on disk at a save

    @property
    def position(self) -> Position:
        return Position(self.step, self.epoch_progress, self.total_tokens)

    def has_run_out_of(self, patience: int | None) -> bool:
        """Says whether so many evaluations have passed with no new best."""
        return bool(patience and self.best and self.best.evaluations_since >= patience)

    def take_evaluation(self, record: dict[str, Any]) -> None:
        """Takes what run.json has noted of the evaluation that followed this state's save, if it has."""
        if str(self.step) in record.get("evaluated", {}):
            best = record["evaluated"][str(self.step)]
            self.best, self.awaits_evaluation = Best(**best) if best else None, False

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "ticks": self.epoch_progress,
            "skipped": self.skipped,
            "counts": self.counts,
            "decisions": asdict(self.decisions),
            "total_tokens": self.total_tokens,
            "schedule_start": self.schedule_start._asdict(),
            "best": asdict(self.best) if self.best else None,
            "kept_steps": self.kept_steps,
            "health": asdict(self.health),
            "awaits_evaluation": self.awaits_evaluation,
            "unlogged": self.unlogged,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            step=stored["step"],
            epoch_progress=stored["ticks"],
            skipped=stored["skipped"],
            counts=Counter(stored["counts"]),
            lanes=stored.get("lanes"),
            decisions=Decisions.from_json(stored.get("decisions", {})),
            total_tokens=stored.get("total_tokens", 0),
            schedule_start=Position(**stored.get("schedule_start", {})),
            best=Best(**stored["best"]) if stored.get("best") else None,
            kept_steps=stored.get("kept_steps", []),
            health=Health(**stored.get("health", {"has_learned": True})),
            awaits_evaluation=stored.get("awaits_evaluation", False),
            unlogged=stored.get("unlogged", {}),
        )


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""


@dataclass
class Checkpoint:
    """A checkpoint that has been found intact, with all that it holds besides its tensors and assets."""

    folder: Path
    state: RunState
    recipe: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]
    format_version: int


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
    return Checkpoint(folder, state, stored["recipe"], stored["fingerprints"], stored["format_version"])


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
