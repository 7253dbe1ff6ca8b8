"""What a checkpoint holds besides its tensors: the run's state, recipe and fingerprints. None of it is a pickle."""

import bisect
import itertools
import json
import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from isotrain.checkpoint import store
from isotrain.checkpoint.edges.files import Files, read_json
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import Line
from isotrain.data.order import Decisions
from isotrain.modeling.edges.meta_model import HFModel, stored_tensors
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
ASSETS = "assets"


@dataclass
class Health:
    """Whether the run learns or diverges. Only its end is judged, so a spike that passes never stops one."""

    recent: list[float] = field(default_factory=list)  # the last five losses
    first: float = 0.0
    lowest: float = 0.0  # of their medians
    steps_over: int = 0  # in a row, whose loss was past the limit
    has_diverged: bool = False
    has_learned: bool = False
    good_step: int | None = None  # of the newest checkpoint whose weights gave a usual loss
    good_loss: float = 0.0  # that loss, or else the first

    def note_loss(self, loss: float, floor: float | None) -> None:
        """A cross-entropy has a `floor`, which no working model's exceeds. Another loss has only its first value."""
        if not math.isfinite(loss):
            return
        if not self.recent:
            self.first = self.lowest = self.good_loss = loss
        self.recent = [*self.recent[-4:], loss]
        self.lowest = min(self.lowest, statistics.median(self.recent))
        limit = 10 * max(abs(self.first), 1) if floor is None else max(floor, 1.5 * self.lowest)
        self.steps_over = self.steps_over + 1 if loss > limit else 0
        self.has_diverged = self.steps_over >= (3 if loss > self.first else 20) or loss > 5 * limit

    def judge_checkpoint(self, step: int) -> None:
        """It is good if the latest loss is near the lowest, or below that of the good one before it."""
        loss = self.recent[-1] if self.recent else 0.0
        if loss <= max(self.good_loss, self.lowest + max(1, abs(self.lowest) / 4)):
            self.good_step, self.good_loss = step, loss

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

    def step_to_export(self, keeps_best: bool, checkpoints: Path) -> int:
        """Returns the last step or the best, and raises if the run has no result. A best step outlasts a divergence."""
        best, health = self.best if keeps_best else None, self.health
        if best and best.step == 0:
            raise UserError(
                "No step evaluated better than the model that the run began from, so it has no export. "
                f"The last step is {checkpoints / store.folder_name(self.step)}."
            )
        if health.has_diverged and not best:
            raise UserError(
                f"The run has diverged: its loss went from {health.lowest:.3g} to {health.recent[-1]:.3g}, so it has "
                f"no export. {health.advice(store.list_checkpoints(checkpoints))}"
            )
        if not health.has_learned:
            raise UserError(
                "The run has learned nothing, since no step had a gradient to follow. In RL, that is so when every "
                "reward is None, or the completions of each prompt all get the same one: see completions.jsonl."
            )
        return best.step if best else self.step

    def to_json(self) -> dict[str, Any]:
        """Each rank stores its lanes itself."""
        stored = asdict(replace(self, lanes=None))
        del stored["lanes"], stored["epoch_progress"]
        start = self.schedule_start._asdict()
        return stored | {"ticks": self.epoch_progress, "counts": self.counts, "schedule_start": start}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(
            cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__}),
            epoch_progress=stored["ticks"],
            counts=Counter(stored["counts"]),
            decisions=Decisions.from_json(stored["decisions"]),
            schedule_start=Position(**stored["schedule_start"]),
            best=stored["best"] and Best(**stored["best"]),
            health=Health(**stored["health"]),
        )


class SavedLanes(Sequence[Any]):
    """The states of a checkpoint's lanes. A file is read when one of its lanes is first asked for."""

    def __init__(self, folder: Path, lanes_per_rank: list[int]) -> None:
        self.folder = folder.absolute()
        self.starts = [0, *itertools.accumulate(lanes_per_rank)]
        self.by_rank: dict[int, list[Any]] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, number: Any) -> Any:
        lane = range(len(self))[number]
        rank = bisect.bisect_right(self.starts, lane) - 1
        if rank not in self.by_rank:
            self.by_rank[rank] = read_json(self.folder / store.lane_file(rank))
        return self.by_rank[rank][lane - self.starts[rank]]


@dataclass
class Checkpoint:
    """A checkpoint. Its tensors and its lanes are read when they are asked for."""

    folder: Path
    state: RunState
    tensors: store.Tensors
    recipe: dict[str, Any]  # by dotted key
    fingerprints: dict[str, str]
    has_older_format: bool

    def load(self, lm: HFModel, optimizer_state: dict[str, Tensor] | None, world: World) -> None:
        """Fills the model's shards in place, and those of the optimizer's state if it is given."""
        with world.sync_errors():
            stored, tensors = self.tensors, saved_tensors(lm, optimizer_state or {})
            if self.has_older_format:
                from isotrain.checkpoint.options.migrate import match_tensors

                match_tensors(stored, tensors, lm)
            stored.restore(tensors)
            # The optimizer's state, if it has any, shows what trained. A buffer may go with a version of transformers.
            trained = [name for name in stored.shapes if name.startswith("optimizer.")] or stored.shapes
            if optimizer_state is not None and (extra := set(trained) - tensors.keys()):
                raise stored.another_model(f"this one has no place for {min(extra)}")


def read_checkpoint(folder: Path, world: World) -> Checkpoint:
    """Checks a checkpoint, and reads its state. Every rank calls this."""
    store.check_intact(folder, world)
    return open_checkpoint(folder, world)


def open_checkpoint(folder: Path, world: World) -> Checkpoint:
    stored = world.on_main(lambda: read_json(folder / store.STATE))
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, from a newer isotrain. Upgrade to read it.")
    if version < FORMAT_VERSION:
        from isotrain.checkpoint.options.migrate import OLD_DEFAULTS

        stored["state"] = OLD_DEFAULTS | stored["state"]
    state, tensors = RunState.from_json(stored["state"]), store.Tensors(folder)
    if tensors.lanes_per_rank:
        state.lanes = SavedLanes(folder, tensors.lanes_per_rank)
    return Checkpoint(folder, state, tensors, stored["recipe"], stored["fingerprints"], version < FORMAT_VERSION)


def newest_intact(parent: Path, world: World) -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest intact checkpoint in a folder of them, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in reversed(world.on_main(lambda: store.list_checkpoints(parent)).values()):
        try:
            return read_checkpoint(path, world), damaged
        except store.Damaged as damage:
            log.warning(f"{damage} Falling back to the one before.")
            damaged.append(path)
    return None, damaged


def saved_files(state: RunState, recipe: dict[str, Any], fingerprints: dict[str, str], assets: Files) -> Files:
    """Returns the small files of a checkpoint."""
    stored = {"format_version": FORMAT_VERSION, "recipe": recipe, "fingerprints": fingerprints}
    files = {f"{ASSETS}/{name}": content for name, content in assets.items()}
    return files | {store.STATE: json.dumps(stored | {"state": state.to_json()}).encode()}


def saved_tensors(lm: HFModel, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint holds. Frozen weights are left out, since they can be loaded again."""
    frozen = {name for name, parameter in lm.named_parameters() if not parameter.requires_grad}
    weights = {f"model.{name}": tensor.detach() for name, tensor in stored_tensors(lm).items() if name not in frozen}
    return weights | {f"optimizer.{name}": tensor for name, tensor in optimizer_state.items()}
