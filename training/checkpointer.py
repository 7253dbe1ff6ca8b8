"""When the loop saves: on schedule, at its end, and before an error would lose the steps since the last save."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError
from isotrain.configs.metrics_file import FINGERPRINT, Line
from isotrain.modeling.model import Model
from isotrain.parallel.fingerprint import fingerprint
from isotrain.parallel.sharding import reshard
from isotrain.training.loader import StepBatch
from isotrain.training.monitor import Monitor
from isotrain.training.optimizer import Optimizer
from isotrain.training.schedule import is_due

log = logging.getLogger(__name__)


class Checkpointer:
    """Saves the run as it was after the last finished step. Every rank calls its methods."""

    def __init__(self, run: Run, model: Model, optimizer: Optimizer, monitor: Monitor) -> None:
        self.run, self.model, self.optimizer, self.monitor = run, model, optimizer, monitor
        self.unsaved: StepBatch | None = None
        self.is_save_due = False

    def note_finished(self, step: StepBatch) -> None:
        if self.run.options.saves:
            self.unsaved = step

    def _is_due(self) -> bool:
        step = self.run.state.step
        return self.is_save_due or is_due(step, self.run.options.save_steps) or step == self.run.best_step

    def fingerprint_if_due(self, is_final: bool) -> Line:
        """Returns what `train.bitwise` adds to the metrics of a step that is to be saved, or that ends the launch."""
        if not self.model.is_bitwise or not (is_final or self._is_due()):
            return {}
        reshard(self.model)
        trained = {name: weight for name, weight in self.model.lm.named_parameters() if weight.requires_grad}
        if self.run.config.train.router_bias_rate and self.model.world.is_main:  # every rank has all of each bias
            trained |= {name: self.model.lm.get_buffer(name) for name in self.model.router_biases.values()}
        return {FINGERPRINT: fingerprint(trained, self.model.mesh)}

    def save_if_due(self, is_final: bool) -> None:
        """Saves on schedule, at a new best, and with `is_final` because the run ends here.

        After a skipped step the run may be going wrong, so no save may push out the good checkpoints. A scheduled one
        is put off until a step succeeds. A final one holds work that would be lost, so it is made, and deletes nothing.
        """
        state = self.run.state
        self.is_save_due = self._is_due()
        if self.unsaved is None or not (is_final or self.is_save_due):
            return
        if state.skipped and not is_final:
            log.warning(f"Step {state.step} is not saved, since it was skipped. The next step that succeeds will be.")
            return
        if state.skipped:
            self._stop_pruning()
        self.monitor.flush()
        reshard(self.model)  # an error may have come between two forward passes
        lanes = []
        if self.model.mesh.is_first_in_sequence_group:
            lanes = [snapshot.to_json() for snapshot in self.unsaved.local.snapshots]
        self.run.save(self.model.lm, self.optimizer.state, lanes, is_final)
        self.unsaved = None
        self.is_save_due = False
        if state.skipped:
            log.warning(
                f"Step {state.step} was skipped, so its checkpoint may hold a model that has diverged. No earlier one "
                "was deleted: to go back to one, name it in train.checkpoint.load_path."
            )

    def _stop_pruning(self) -> None:
        saver = self.run.saver
        saver.wait()  # the save in progress is of a good step
        saver.config = dataclasses.replace(saver.config, keep_every=1)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Guards against a broken row, a lost connection or a failing reward, which raise on every rank at once."""
        try:
            yield
        except UserError:
            self.save_if_due(is_final=True)
            raise
