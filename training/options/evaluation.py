"""Evaluation: the objective's metrics over every row of every evaluation set, the best step, and sample answers."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from isotrain.checkpoint.edges.run import Run
from isotrain.checkpoint.edges.state import Best, read_checkpoint
from isotrain.checkpoint.store import Damaged, folder_name
from isotrain.common.errors import UserError, suggestion
from isotrain.common.metrics_file import Line
from isotrain.data.edges.corpus import Corpus
from isotrain.data.encoder import describe_events
from isotrain.modeling.edges.meta_model import HFModel, seeded
from isotrain.modeling.model import Model
from isotrain.parallel.sharding import reshard
from isotrain.training.edges.stopping import MustStop, Stopped
from isotrain.training.job import Job
from isotrain.training.loader import Steps, StepSource
from isotrain.training.metrics import metrics_for, without_internal
from isotrain.training.objectives import Objective

log = logging.getLogger(__name__)


class BestTracker:
    """Every rank has one. They all see the same reduced metrics, so they agree with no exchange."""

    def __init__(self, run: Run, corpus: Corpus) -> None:
        self.run, self.goal = run, run.config.goal
        fingerprints = [manifest.fingerprint for manifest in corpus.eval_sets.values()]
        self.fingerprint = hashlib.sha256(repr((tuple(self.goal or ()), fingerprints)).encode()).hexdigest()

    def resume(self, lm: HFModel, evaluate: Callable[[], Line]) -> None:
        """Checks the best of the earlier launches. If what is measured has changed, it is kept and scored again."""
        run, state, best = self.run, self.run.state, self.run.state.best
        if best is None or run.checkpoint is None:
            return
        if run.measures_otherwise:
            best.fingerprint = ""
        is_comparable = best.fingerprint == self.fingerprint
        if run.checkpoint.recipe.get("train.checkpoint.keep_best") and not (is_comparable and run.options.keep_best):
            state.kept_steps = sorted({*state.kept_steps, best.step})
        if self.goal is None or (is_comparable and not (run.options.keep_best and best.step)):
            return
        try:
            of_best = run.checkpoint
            if best.step != state.step:
                of_best = read_checkpoint(run.saver.parent / folder_name(best.step), run.world)
        except Damaged as damage:
            cause = str(damage) if is_comparable else "What is measured has changed."
            log.warning(f"{cause} Step {best.step} no longer counts as the best, and the search starts anew.")
            state.best = None
            return
        if not is_comparable:
            log.info(f"What is measured has changed, so step {best.step}, the best, is evaluated again.")
            of_best.load(lm, None, run.world)
            best.metric, best.value, best.fingerprint = self.goal.metric, self._value(evaluate()), self.fingerprint
            run.checkpoint.load(lm, None, run.world)
            state.best = best if math.isfinite(best.value) else None

    def _value(self, line: Line) -> float:
        assert self.goal is not None
        metric = self.goal.metric
        if metric not in line:
            known = [name for name in line if name.startswith("eval_")]
            raise UserError(
                f"train.checkpoint.keep_best: the evaluation gives no {metric}. It gives {', '.join(known)}."
                f"{suggestion(metric, known)}"
            )
        return float(line[metric])

    def note(self, line: Line) -> None:
        """Compares an evaluation of the current step with the best before it."""
        if self.goal is None:
            return
        state, value = self.run.state, self._value(line)
        # A skipped step is not saved, and nor is a baseline. That of step 0 takes part, to tell a run that got worse.
        can_be_kept = not state.skipped and ("loss" in line or state.step == 0)
        is_better = state.best is None or self.goal.prefers(value, state.best.value)
        if can_be_kept and math.isfinite(value) and is_better:
            state.best = Best(self.goal.metric, value, state.step, self.fingerprint)
        elif state.best and state.best.step != state.step:
            state.best.evaluations_since += 1


class Evaluator:
    """Does all that is due at an evaluation. Every rank calls its methods."""

    def __init__(self, job: Job, objective: Objective, source: StepSource, must_stop: MustStop) -> None:
        self.model, self.objective, self.source, self.must_stop = job.model, objective, source, must_stop
        self.best = BestTracker(job.run, job.corpus)
        self.sample_writer = None
        if job.config.train.writes_samples:
            from isotrain.training.options.samples import SampleWriter

            self.sample_writer = SampleWriter(job.config, job.corpus, job.model)

    def resume(self) -> None:
        def of_loaded_weights() -> Line:
            with self._evaluating():
                return evaluate(self.model, self.objective, self.source, self.must_stop)

        self.best.resume(self.model.lm, of_loaded_weights)

    def evaluate_into(self, line: Line) -> list[Line]:
        """Adds the evaluation's metrics to the current step's line, and returns the sample answers: all or nothing."""
        with self._evaluating():
            results = evaluate(self.model, self.objective, self.source, self.must_stop) if self.source.eval_sets else {}
            samples = self.sample_writer.write(self.must_stop) if self.sample_writer else []
        if results:
            self.best.note(line | results)
        line |= results
        return samples

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        with seeded(0):  # so that a resume repeats it, and the next step's random numbers stay as they are
            yield
        self.model.train(was_training)


@torch.no_grad()
def evaluate(model: Model, objective: Objective, source: StepSource, must_stop: MustStop) -> dict[str, float]:
    """Returns each metric as `eval_NAME` over all sets and, if there are several, as `eval_NAME/SET` too."""
    overall = metrics_for(model)
    by_set = {name: metrics_for(model) for name in source.eval_sets}
    for name, of_set in by_set.items():
        for step in source.eval_steps(name):
            if must_stop():
                raise Stopped
            parts = [objective(model, batch).to_metrics(batch, model.mesh) for batch in step.updates[0]]
            parts += [step.metrics, *step.more_metrics]
            overall.add(*parts)
            of_set.add(*parts)
    reshard(model)

    line = {f"eval_{metric}": value for metric, value in without_internal(overall.reduce()).items()}
    if len(by_set) > 1:
        for name, of_set in by_set.items():
            line |= {f"eval_{metric}/{name}": value for metric, value in without_internal(of_set.reduce()).items()}
    return line


def check_eval_set(name: str, steps: Steps) -> None:
    """Reads a set once before training, so that a broken row doesn't show only at the end."""
    samples, events = 0, Counter[str]()
    for step in steps:
        samples += step.totals["samples"]
        events += step.events
    summary = "; ".join(describe_events(events))
    if not samples:
        raise UserError(
            f"{name} has nothing to evaluate ({summary}). "
            "Check data.max_seq_len, and data.eval_path or data.eval_fraction."
        )
    if summary:
        log.info(f"Evaluation data, {name}: {summary}.")
