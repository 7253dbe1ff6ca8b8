"""Tells from the training loss whether a run has diverged or has learned nothing, and which checkpoint is good."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path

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
