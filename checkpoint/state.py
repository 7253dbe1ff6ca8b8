"""The state of a run that a checkpoint stores beside its tensors."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from isotrain.configs.errors import UserError
from isotrain.configs.metrics_file import Line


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
    total_tokens: int = 0  # trained on in all steps. Format 1 lacks it, so a resume recovers it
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
            "lanes": self.lanes,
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
            lanes=stored["lanes"],
            total_tokens=stored.get("total_tokens", 0),
            schedule_start=Position(**stored.get("schedule_start", {})),
            best=Best(**stored["best"]) if stored.get("best") else None,
            kept_steps=stored.get("kept_steps", []),
            health=Health(**stored.get("health", {"has_learned": True})),
            awaits_evaluation=stored.get("awaits_evaluation", False),
            unlogged=stored.get("unlogged", {}),
        )
