"""Follows which evaluated step is the best so far, for `keep_best` and early stopping. The run's state holds it."""

import hashlib
import logging
import math
from collections.abc import Callable

from isotrain.checkpoint.format import Damaged, folder_name, read_checkpoint
from isotrain.checkpoint.run import Run
from isotrain.checkpoint.state import Best
from isotrain.configs.errors import UserError, suggestion
from isotrain.configs.metrics_file import Line
from isotrain.data.corpus import Corpus
from isotrain.modeling.meta_model import HFModel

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
            folder = run.saver.parent / folder_name(best.step)
            if best.step != state.step:
                read_checkpoint(folder, run.world)
        except Damaged as damage:
            cause = str(damage) if is_comparable else "What is measured has changed."
            log.warning(f"{cause} Step {best.step} no longer counts as the best, and the search starts anew.")
            state.best = None
            return
        if not is_comparable:
            log.info(f"What is measured has changed, so step {best.step}, the best, is evaluated again.")
            run.load_weights(lm, folder)
            best.metric, best.value, best.fingerprint = self.goal.metric, self._value(evaluate()), self.fingerprint
            run.load_weights(lm, run.checkpoint.folder)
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
