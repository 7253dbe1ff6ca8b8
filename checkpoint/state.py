"""The state of a run that a checkpoint stores beside its tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from isotrain.checkpoint.health import Health
from isotrain.configs.metrics_file import Line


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
