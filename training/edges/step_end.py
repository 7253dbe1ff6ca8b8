"""What follows a step's update, in the order that loses nothing: save, evaluate, log, and only then delete."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import FINGERPRINT, Line
from isotrain.data.order import ONE_EPOCH
from isotrain.modeling.model import Model
from isotrain.parallel.edges.tensors import fingerprint
from isotrain.parallel.sharding import reshard
from isotrain.training.edges.monitor import Monitor
from isotrain.training.edges.stopping import Stopped, check_all_were_asked, check_skipped_steps
from isotrain.training.loader import StepBatch
from isotrain.training.optimizer import Optimizer
from isotrain.training.options.evaluation import Evaluator
from isotrain.training.schedule import is_due, is_over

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
        self.unsaved = step if self.run.options.saves or state.health.has_diverged else None  # a verdict loses nothing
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


@dataclass
class StepEnd(AbstractContextManager["StepEnd"]):
    """Every rank calls its methods, in a `with` block that a request to stop ends."""

    run: Run
    monitor: Monitor
    evaluator: Evaluator
    checkpointer: Checkpointer
    reason_to_stop: Callable[[], str | None]
    stop_reason: str | None = None
    evaluated_step: int | None = None  # the last

    def resume(self) -> None:
        """Finishes what was left of the checkpoint's step."""
        if str(self.run.state.step) in self.run.record.get("evaluated", {}):
            self.evaluated_step = self.run.state.step
        self.evaluator.resume()
        if self.run.state.awaits_evaluation:
            self._evaluate_again(is_last=False)

    def evaluate_baseline(self) -> None:
        state = self.run.state
        log.info("Evaluating the model as it starts.")
        line = {"step": state.step, "epoch": state.epoch_progress / ONE_EPOCH, "total_tokens": state.total_tokens}
        samples = self.evaluator.evaluate_into(line)
        if self.run.config.train.only_evaluates:
            self.run.take_over()
        self.monitor.hold(line)
        self.monitor.release(samples, is_last=False)

    def end_step(self, line: Line, completions: Sequence[Line] | None, is_last: bool, needs_stop: bool) -> None:
        is_last = is_last or is_over(self.run.state, self.run.config)
        self.monitor.hold(line, completions)
        check_skipped_steps(self.run, is_last)
        self.run.state.awaits_evaluation = self.evaluator.is_due(is_last)
        self._finish(line, is_last, needs_stop)
        if needs_stop and not is_over(self.run.state, self.run.config) and not is_last:
            raise Stopped

    def _finish(self, line: Line, is_last: bool, needs_stop: bool = False) -> None:
        state, checkpointer, samples = self.run.state, self.checkpointer, []
        with checkpointer.saving_on_error():
            checkpointer.add_fingerprint_if_due(line, is_last or needs_stop)
            if state.awaits_evaluation:
                checkpointer.save_if_due(is_last or needs_stop)
                samples = self.evaluator.evaluate_into(line)
                state.awaits_evaluation, self.evaluated_step = False, state.step
                is_last = is_last or is_over(state, self.run.config)  # it may stop early
                checkpointer.add_fingerprint_if_due(line, is_last)
            self.monitor.release(samples, is_last)
            checkpointer.save_if_due(is_last or needs_stop)
            is_saved = self.evaluated_step == checkpointer.saved_step == state.step
            if is_saved and not self.monitor.flush() and self.run.note_evaluation():
                checkpointer.saved_best = self.run.best_step

    def _evaluate_again(self, is_last: bool) -> None:
        line = self.monitor.last_line()
        self.run.state.awaits_evaluation = "loss" in line and self.evaluator.is_due(is_last=True)
        if "loss" in line:
            self.monitor.hold(line)
            self._finish(line, is_last)

    def end_run(self) -> None:
        """A source may end without having marked its last step."""
        state = self.run.state
        if self.run.has_taken_over and self.evaluated_step != state.step and self.evaluator.is_due(is_last=True):
            self._evaluate_again(is_last=True)
        self.checkpointer.save_if_due(is_final=True)
        self.checkpointer.prune(has_ended=True)
        self.monitor.finish(has_ended=True)

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> bool:
        if error_type is not Stopped:
            return False
        self.checkpointer.save_if_due(is_final=True)
        self.checkpointer.prune()
        self.run.saver.wait()  # these two raise if a failure of theirs was the reason
        self.monitor.finish(has_ended=False)
        self.stop_reason = self.run.world.first(self.reason_to_stop())
        check_all_were_asked(self.run.world, self.reason_to_stop, self.run.state.step)
        return True
