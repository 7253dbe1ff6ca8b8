"""Follows which evaluated step is the best so far, for `keep_best` and early stopping. The run's state holds it."""

import hashlib
import logging
import math

from isotrain.checkpoint.format import folder_name
from isotrain.checkpoint.run import Run
from isotrain.checkpoint.state import Best
from isotrain.configs.errors import UserError, suggestion
from isotrain.configs.metrics_file import Line
from isotrain.data.corpus import Corpus

log = logging.getLogger(__name__)


class BestTracker:
    """Every rank has one. They all see the same reduced metrics, so they agree with no exchange."""

    def __init__(self, run: Run, corpus: Corpus) -> None:
        self.run, self.goal = run, run.config.goal
        fingerprints = [manifest.fingerprint for manifest in corpus.eval_sets.values()]
        self.fingerprint = hashlib.sha256(repr((tuple(self.goal or ()), fingerprints)).encode()).hexdigest()

        best = run.state.best
        if best is None:
            return
        if self.goal is None or run.starts_folder:
            run.state.best = None
            return
        fault = run.world.on_main(lambda: self._why_void(best))
        if fault:
            log.warning(f"Step {best.step} no longer counts as the best, since {fault}. The search starts anew.")
            run.state.best = None

    def _why_void(self, best: Best) -> str | None:
        if best.fingerprint != self.fingerprint:
            return "the metric or the evaluation data has changed"
        is_saved = (self.run.saver.parent / folder_name(best.step)).exists()
        if self.run.options.keep_best and best.step and not is_saved:
            return "its checkpoint is missing"
        return None

    def note(self, line: Line) -> None:
        """Compares an evaluation of the current step with the best before it."""
        if self.goal is None:
            return
        metric, state = self.goal.metric, self.run.state
        if metric not in line:
            known = [name for name in line if name.startswith("eval_")]
            raise UserError(
                f"train.checkpoint.keep_best: the evaluation gives no {metric}. It gives {', '.join(known)}."
                f"{suggestion(metric, known)}"
            )

        # A skipped step is not saved, and nor is a baseline. Only that of step 0 can be had again, from the source.
        can_be_kept = not state.skipped and ("loss" in line or state.step == 0)
        value = line[metric]
        is_better = state.best is None or self.goal.prefers(value, state.best.value)
        if can_be_kept and math.isfinite(value) and is_better:
            state.best = Best(metric, value, state.step, self.fingerprint)
        elif state.best:
            state.best.evaluations_since += 1
