"""When the loop saves and prunes. It saves before anything that may fail, and deletes only for what has proved good."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
        self.saved_step = None if run.starts_folder else run.state.step
        self.saved_best = run.best_step  # as a resume from that step would have it

    def note_finished(self, step: StepBatch) -> None:
        """A step's loss tells of the weights before it, so only now can their checkpoint take the place of others."""
        state = self.run.state
        if self.run.options.saves or state.health.has_diverged:  # so that the verdict loses nothing
            self.unsaved = step
        if self.saved_step == state.step - 1:
            self.prune()

    def prune(self, has_ended: bool = False) -> None:
        state = self.run.state
        if self.saved_step is None or state.skipped or not self.run.has_taken_over:
            return
        state.health.judge_checkpoint(self.saved_step)
        if has_ended and not state.health.has_diverged:
            state.health.good_step = self.saved_step
        kept = {state.health.good_step, self.run.best_step, self.saved_best, *state.kept_steps}
        self.run.saver.prune(self.saved_step, kept)

    def _is_due(self) -> bool:
        step, options = self.run.state.step, self.run.options
        is_scheduled = is_due(step, options.save_steps) or is_due(step, options.keep_every or 0)
        return self.is_save_due or is_scheduled or step == self.run.best_step

    def add_fingerprint_if_due(self, line: Line, is_final: bool) -> None:
        """`train.bitwise` adds one to the metrics of a step that is to be saved, or that ends the launch."""
        if not self.model.is_bitwise or FINGERPRINT in line or not (is_final or self._is_due()):
            return
        reshard(self.model)
        trained = {name: weight for name, weight in self.model.lm.named_parameters() if weight.requires_grad}
        if self.run.config.train.router_bias_rate and self.model.world.is_main:  # every rank has all of each bias
            trained |= {name: self.model.lm.get_buffer(name) for name in self.model.router_biases.values()}
        line[FINGERPRINT] = fingerprint(trained, self.model.mesh)

    def save_if_due(self, is_final: bool) -> None:
        """Saves on schedule, at a new best, and with `is_final` because the launch ends here.

        After a skipped step the run may be going wrong, so a scheduled save is put off until a step succeeds.
        """
        state = self.run.state
        if self.unsaved is None:
            return
        self.is_save_due = self._is_due()
        if not is_final and (state.skipped or not self.is_save_due):
            return
        state.unlogged = self.monitor.flush()
        reshard(self.model)  # an error may have come between two forward passes
        lanes = []
        if self.model.mesh.is_first_in_sequence_group:
            lanes = [snapshot.to_json() for snapshot in self.unsaved.local.snapshots]
        self.run.save(self.model.lm, self.optimizer.state, lanes, is_final)
        self.saved_step, self.saved_best = state.step, self.run.best_step
        self.unsaved, self.is_save_due = None, False

    @contextmanager
    def saving_on_error(self, may_be_alone: bool = False) -> Iterator[None]:
        """Saves if the block fails on every rank. Unless one `may_be_alone` with it, a `UserError` always does."""
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # the first error is the one to report
                if self.unsaved and (may_be_alone or not isinstance(error, UserError)):
                    self.run.saver.wait_for_all_ranks()
                self.save_if_due(is_final=True)
            raise
