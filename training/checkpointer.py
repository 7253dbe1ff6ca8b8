"""When the loop saves: on schedule, at its end, and before an error would lose the steps since the last save."""

from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError
from isotrain.modeling.model import Model
from isotrain.parallel.sharding import reshard
from isotrain.training.loader import StepBatch
from isotrain.training.monitor import Monitor
from isotrain.training.optimizer import Optimizer
from isotrain.training.schedule import is_due


class Checkpointer:
    """Saves the run as it was after the last finished step. Every rank calls its methods."""

    def __init__(self, run: Run, model: Model, optimizer: Optimizer, monitor: Monitor) -> None:
        self.run, self.model, self.optimizer, self.monitor = run, model, optimizer, monitor
        self.unsaved: StepBatch | None = None

    def note_finished(self, step: StepBatch) -> None:
        if self.run.options.save_steps:
            self.unsaved = step

    def save_if_due(self, is_final: bool) -> None:
        state = self.run.state
        # After a skipped step the run may be going wrong, and its saves would push out the good checkpoints.
        is_on_schedule = is_due(state.step, self.run.options.save_steps) and not state.skipped
        if self.unsaved is None or not (is_final or is_on_schedule):
            return
        self.monitor.flush()
        reshard(self.model)  # an error may have come between two forward passes
        lanes = []
        if self.model.mesh.is_first_in_sequence_group:
            lanes = [snapshot.to_json() for snapshot in self.unsaved.local.snapshots]
        self.run.save(self.model.lm, self.optimizer.state, lanes, is_final)
        self.unsaved = None

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Guards against a broken row, a lost connection or a failing reward, which raise on every rank at once."""
        try:
            yield
        except UserError:
            self.save_if_due(is_final=True)
            raise
