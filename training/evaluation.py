"""Evaluation: the objective's metrics over every row of every evaluation set, the best step, and sample answers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from isotrain.checkpoint.run import Run
from isotrain.configs.metrics_file import Line
from isotrain.data.corpus import Corpus
from isotrain.modeling.meta_model import seeded
from isotrain.modeling.model import Model
from isotrain.parallel.sharding import reshard
from isotrain.training.best import BestTracker
from isotrain.training.loader import StepSource
from isotrain.training.metrics import Metrics, without_internal
from isotrain.training.objectives import Objective
from isotrain.training.samples import SampleWriter
from isotrain.training.schedule import is_due
from isotrain.training.stopping import MustStop, Stopped


class Evaluator:
    """Does all that is due at an evaluation. Every rank calls its methods."""

    def __init__(
        self, run: Run, model: Model, objective: Objective, source: StepSource, corpus: Corpus, must_stop: MustStop
    ) -> None:
        self.state, self.config = run.state, run.config.train
        self.model, self.objective, self.source, self.must_stop = model, objective, source, must_stop
        self.best = BestTracker(run, corpus)
        self.sample_writer = None
        if self.config.writes_samples:
            self.sample_writer = SampleWriter(run.config, corpus, model)
        self.wants_baseline = self.config.only_evaluates or (self.config.eval_at_start and run.starts_folder)

    def is_due(self, is_last: bool) -> bool:
        has_work = bool(self.source.eval_sets or self.sample_writer)
        return has_work and (is_last or is_due(self.state.step, self.config.eval_steps))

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
    overall = Metrics(model.world, model.is_bitwise)
    by_set = {name: Metrics(model.world, model.is_bitwise) for name in source.eval_sets}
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
