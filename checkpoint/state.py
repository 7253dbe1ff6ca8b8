"""The state of a run that a checkpoint stores beside its tensors."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self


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
