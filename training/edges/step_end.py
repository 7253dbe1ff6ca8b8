"""What follows a step's update, in the order that loses nothing: save, evaluate, log, and only then delete."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from isotrain.checkpoint.store import list_checkpoints
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import FINGERPRINT, Line
from isotrain.data.batch import Batch
from isotrain.data.encoder import describe_events
from isotrain.data.order import ONE_EPOCH
from isotrain.parallel.sharding import reshard
from isotrain.training.edges.monitor import Monitor
from isotrain.training.edges.stopping import Stopped, check_all_were_asked, must_stop, stop_requests
from isotrain.training.edges.terminal import log_end
from isotrain.training.edges.throughput import Speedometer
from isotrain.training.job import Job
from isotrain.training.loader import StepBatch, StepSource
from isotrain.training.metrics import Metric, Update, without_internal
from isotrain.training.objectives import Objective
from isotrain.training.optimizer import Optimizer
from isotrain.training.schedule import is_due, is_over

if TYPE_CHECKING:
    from isotrain.training.options.evaluation import Evaluator

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3


class StepEnd:
    """Ends each step and, as its `with` block closes, the launch. Every rank calls its methods."""

    def __init__(
        self, job: Job, optimizer: Optimizer, objective: Objective, source: StepSource, loss_limit: float | None
    ) -> None:
        self.job, self.run, self.model, self.state = job, job.run, job.model, job.run.state
        self.config = job.config.train
        self.optimizer, self.objective, self.source, self.loss_limit = optimizer, objective, source, loss_limit
        self.evaluator: Evaluator | None = None
        self.first_step = self.state.step
        self.ended: StepBatch | None = None  # the last step that did
        self.phase: Literal["between", "computing", "updating"] = "between"  # only in the last do weights change
        self.is_unsaved = self.is_save_due = False
        self.saved_step = None if self.run.starts_folder else self.state.step
        self.saved_best = self.run.best_step  # as a resume from that step would have it
        self.evaluated_step = self.state.step if str(self.state.step) in self.run.record.get("evaluated", {}) else None
        self.is_stopping = False
        self.has_result = False  # whether there is a finished model to export

    def __enter__(self) -> Self:
        run = self.run
        with ExitStack() as stack:
            self.monitor = stack.enter_context(Monitor(run))
            self.reason_to_stop = stack.enter_context(stop_requests(run.world, self.config.time_limit_minutes))
            self.advance_profiler: Callable[[], None] = lambda: None
            if self.config.profile.enable and run.world.is_main:
                from isotrain.training.options.profiling import profiling

                self.advance_profiler = stack.enter_context(profiling(self.config.profile, run.folder / "trace.json"))
            stack.callback(run.saver.wait)
            with self._until_stopped():
                if self.source.eval_sets or self.config.writes_samples or self.state.best:
                    from isotrain.training.options.evaluation import Evaluator

                    stops = partial(must_stop, run.world, self.reason_to_stop)
                    self.evaluator = Evaluator(self.job, self.objective, self.source, stops)
                    self.evaluator.resume()
                if self.state.awaits_evaluation:  # the checkpoint was saved before its step's evaluation
                    self._evaluate_again(is_last=False)
            self.speedometer = Speedometer(self.model)
            self.stack = stack.pop_all()
        return self

    def begin(self, has_steps: bool) -> None:
        """Evaluates the model as it starts, if the recipe asks for that, and starts the clock."""
        wants_baseline = self.config.only_evaluates or (self.config.eval_at_start and self.run.starts_folder)
        if self.evaluator and wants_baseline and not self.is_stopping:
            with self._until_stopped(), self.speedometer.paused():
                log.info("Evaluating the model as it starts.")
                line = self._position() | {"total_tokens": self.state.total_tokens}
                samples = self.evaluator.evaluate_into(line)
                if self.config.only_evaluates:
                    self.run.take_over()
                self.monitor.hold(line)
                self.monitor.release(samples, is_last=False)
        if has_steps:
            self.monitor.start_training()

    def measure(self, step: StepBatch, micro_batches: Sequence[Batch]) -> list[dict[str, Metric]]:
        """Returns this rank's part of what `end_step` needs from all ranks, once an update's gradients are there."""
        self.phase = "updating"
        lora = self.job.config.model.lora
        if self.state.step == 0 and lora.enable and not lora.adapter_path:
            from isotrain.modeling.options.lora import check_adapters_learn

            check_adapters_learn(self.model.lm)
        needs_stop = bool(self.reason_to_stop()) or self.run.saver.has_failed or bool(self.monitor.failure)
        own = self.speedometer.measure(micro_batches) | {"_needs_stop": Metric.sum(needs_stop)}
        return [step.metrics, *step.more_metrics, own]

    def end_step(self, step: StepBatch, lr: float, updates: Sequence[Update]) -> None:
        if self.optimizer.has_gradients or self.phase != "updating" or not updates:
            raise UserError(
                "end_step comes once a step, after forward_backward and then training.optimizer's clip_and_step or "
                "zero_grad."
            )
        state = self.state
        self.run.take_over()  # only now that a step has worked does an earlier run give way
        self._count(step, updates)
        line = self._line(step, lr, updates) | self.speedometer.lap(step, updates)
        state.health.note(line, self.loss_limit)
        self.ended, self.phase = step, "between"
        self.is_unsaved = self.run.options.saves or state.health.has_diverged  # a verdict loses nothing
        if self.saved_step == state.step - 1:  # a loss tells of the weights before its step, so they are judged now
            self._prune()
        self.advance_profiler()

        is_last, needs_stop = step.is_last or is_over(state, self.job.config), bool(updates[-1]["_needs_stop"])
        with self._until_stopped(), self.speedometer.paused():
            self.monitor.hold(line, step.completions)
            self._check_skipped_steps(is_last)
            state.awaits_evaluation = self._evaluates(is_last)
            self._save_evaluate_and_log(line, is_last, needs_stop)
            self.is_stopping = needs_stop and not is_last and not is_over(state, self.job.config)

    def check_step_has_ended(self) -> None:
        if self.phase != "between":
            raise UserError(f"The loop left step {self.state.step + 1} without calling training.end_step.")

    def save_if_failed(self, error_type: type[BaseException] | None, *details: Any) -> None:
        """Saves the last step that ended, if the next has failed on every rank before it changed any weight."""
        if error_type and issubclass(error_type, Exception) and self.phase == "computing":
            self._save_after_error(may_be_alone=True)

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        if error_type:
            self.stack.__exit__(error_type, *details)
            return
        stop_reason = None
        with self.stack:
            if self.phase == "updating":  # a loop may well break before it has trained on a step
                self.check_step_has_ended()
            is_evaluated = self.evaluated_step == self.state.step
            if self.run.has_taken_over and not self.is_stopping and not is_evaluated and self._evaluates(is_last=True):
                with self._until_stopped():  # a source may end without having marked its last step
                    self._evaluate_again(is_last=True)
            self._save_if_due(is_final=True)
            self._prune(has_ended=not self.is_stopping)
            if self.is_stopping:
                self.run.saver.wait()  # this and the next line raise if a failure of theirs was the reason
            self.monitor.finish(has_ended=not self.is_stopping)
            if self.is_stopping:
                stop_reason = self.run.world.first(self.reason_to_stop())
                check_all_were_asked(self.run.world, self.reason_to_stop, self.state.step)
        if not self.config.only_evaluates:
            log_end(self.run, self.first_step, stop_reason)
            self.has_result = not self.is_stopping

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Saves the last step that ended if the block fails on every rank, as it always does with a `UserError`."""
        try:
            yield
        except Exception as error:
            self._save_after_error(may_be_alone=not isinstance(error, UserError))
            raise

    def _save_after_error(self, may_be_alone: bool) -> None:
        with suppress(Exception):  # the first error is the one to report
            if self.is_unsaved and may_be_alone:
                self.run.saver.wait_for_all_ranks()
            self._save_if_due(is_final=True)

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """A signal may cut an evaluation short."""
        try:
            yield
        except Stopped:
            self.is_stopping = True

    def _count(self, step: StepBatch, updates: Sequence[Update]) -> None:
        """Counts a step in the state that checkpoints store."""
        state = self.state
        first_occurrences = {event: count for event, count in step.events.items() if not state.counts[event]}
        first_occurrences["read"] = state.counts["read"] + step.events["read"]
        for event in describe_events(first_occurrences):
            log.info(f"Data, so far: {event}.")
        state.step += 1
        state.epoch_progress += step.epoch_progress
        state.total_tokens += step.totals["tokens"]
        state.counts += step.events
        is_finite = all(math.isfinite(update["grad_norm"]) for update in updates)
        state.skipped = 0 if is_finite else state.skipped + 1

    def _position(self) -> Line:
        return {"step": self.state.step, "epoch": self.state.epoch_progress / ONE_EPOCH}

    def _line(self, step: StepBatch, lr: float, updates: Sequence[Update]) -> Line:
        """Makes the step's line of metrics.jsonl. A step of several updates logs the mean of their metrics."""
        experts = self.optimizer.experts
        values = [without_internal(update) | (experts.describe(update) if experts else {}) for update in updates]
        line = self._position()
        for name in values[0]:
            line[name] = statistics.fmean(update[name] for update in values if name in update)
        line["lr"] = lr
        for name in ("samples", "tokens", "target_tokens"):
            line[name] = step.totals[name]
        line["total_tokens"] = self.state.total_tokens
        for source, tokens in step.tokens_by_source.items():
            line[f"tokens/{source}"] = tokens
        if self.state.skipped:
            line["skipped"] = True
        return line

    def _check_skipped_steps(self, is_last: bool) -> None:
        """Warns of a skipped step, and ends a run that has skipped several in a row, or all that it had."""
        state = self.state
        if state.skipped:
            log.warning(f"Step {state.step} was skipped: its gradient is not finite.")
        if state.skipped >= MAX_SKIPPED_STEPS or (is_last and state.skipped == state.step):
            raise UserError(
                f"The gradient was not finite in {state.skipped} step(s) in a row, up to step {state.step}. "
                + state.health.advice(list_checkpoints(self.run.saver.parent))
            )
        if state.skipped and is_last:
            log.warning("The run ends on a skipped step, so check its final model before you rely on it.")

    def _evaluates(self, is_last: bool) -> bool:
        has_work = bool(self.source.eval_sets or self.config.writes_samples)
        return has_work and (is_last or is_due(self.state.step, self.config.eval_steps))

    def _evaluate_again(self, is_last: bool) -> None:
        """Takes up the line that was logged for the current step."""
        line = self.monitor.last_line()
        self.state.awaits_evaluation = "loss" in line and self._evaluates(is_last=True)
        if "loss" in line:
            self.monitor.hold(line)
            self._save_evaluate_and_log(line, is_last)

    def _save_evaluate_and_log(self, line: Line, is_last: bool, needs_stop: bool = False) -> None:
        state, samples = self.state, []
        with self.saving_on_error():
            self._add_fingerprint_if_due(line, is_last or needs_stop)
            if self.evaluator and state.awaits_evaluation:
                self._save_if_due(is_last or needs_stop)
                samples = self.evaluator.evaluate_into(line)
                state.awaits_evaluation, self.evaluated_step = False, state.step
                is_last = is_last or is_over(state, self.job.config)  # it may stop early
                self._add_fingerprint_if_due(line, is_last)
            self.monitor.release(samples, is_last)
            self._save_if_due(is_last or needs_stop)
            is_saved = self.evaluated_step == self.saved_step == state.step
            if is_saved and not self.monitor.flush() and self.run.note_evaluation():
                self.saved_best = self.run.best_step

    def _is_due(self) -> bool:
        step, options = self.state.step, self.run.options
        is_scheduled = is_due(step, options.save_steps) or is_due(step, options.keep_every or 0)
        return self.is_save_due or is_scheduled or step == self.run.best_step

    def _add_fingerprint_if_due(self, line: Line, is_final: bool) -> None:
        """`train.bitwise` adds one to the metrics of a step that is to be saved, or that ends the launch."""
        if self.model.is_bitwise and FINGERPRINT not in line and (is_final or self._is_due()):
            from isotrain.training.options.bitwise import fingerprint_weights

            line[FINGERPRINT] = fingerprint_weights(self.model, self.config)

    def _save_if_due(self, is_final: bool) -> None:
        """Saves on schedule, at a new best, and with `is_final` because the launch ends here.

        After a skipped step the run may be going wrong, so a scheduled save is put off until a step succeeds.
        """
        state = self.state
        if not (self.ended and self.is_unsaved):
            return
        self.is_save_due = self._is_due()
        if not is_final and (state.skipped or not self.is_save_due):
            return
        state.unlogged = self.monitor.flush()
        reshard(self.model)  # an error may have come between two forward passes
        lanes = []
        if self.model.mesh.is_first_in_sequence_group:
            lanes = [snapshot.to_json() for snapshot in self.ended.local.snapshots]
        self.run.save(self.model.lm, self.optimizer.state, lanes, is_final)
        self.saved_step, self.saved_best = state.step, self.run.best_step
        self.is_unsaved = self.is_save_due = False

    def _prune(self, has_ended: bool = False) -> None:
        state = self.state
        if self.saved_step is None or state.skipped or not self.run.has_taken_over:
            return
        state.health.judge_checkpoint(self.saved_step)
        if has_ended and not state.health.has_diverged:
            state.health.good_step = self.saved_step
        kept = {state.health.good_step, self.run.best_step, self.saved_best, *state.kept_steps}
        self.run.saver.prune(self.saved_step, kept)
