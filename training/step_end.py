"""What follows a step's update, in the order that loses nothing: save, evaluate, log, and only then delete."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from isotrain.checkpoint.run import Run
from isotrain.configs.metrics_file import Line
from isotrain.data.reader import ONE_EPOCH
from isotrain.training.checkpointer import Checkpointer
from isotrain.training.evaluation import Evaluator
from isotrain.training.monitor import Monitor
from isotrain.training.schedule import is_over
from isotrain.training.stopping import Stopped, check_all_were_asked, check_skipped_steps

log = logging.getLogger(__name__)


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
