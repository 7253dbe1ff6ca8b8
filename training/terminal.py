"""What a run prints as it goes: its progress, its evaluations and its sample answers."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.checkpoint.run import Run
from isotrain.configs.metrics_file import Line, MovingAverage
from isotrain.training.schedule import progress_of

log = logging.getLogger(__name__)

_LOGGED_METRICS = ("loss", "reward", "teacher_kl", "accuracy", "grad_norm")
_SMOOTHING = 0.9
_SHOWN_SAMPLES = 4  # samples.jsonl has them all, in full
_SHOWN_CHARACTERS = 200


class Terminal(ExitStack):
    """Shows a progress bar on a terminal, and elsewhere a line for each step."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.state, self.config = run.state, run.config
        self.first_step = run.state.step
        self.start_progress = progress_of(run.state, run.config.train)
        self.start_time = time.monotonic()
        self.averages = {name: MovingAverage(_SMOOTHING) for name in (run.config.watched_metric, "accuracy")}
        self.bar: Any = None

    def start(self) -> None:
        """Starts the clock and the bar. What came before the first step says nothing of how long the rest takes."""
        self.start_time = time.monotonic()
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            bar = tqdm(total=1.0, initial=self.start_progress, bar_format=layout, dynamic_ncols=True)
            self.bar = self.enter_context(bar)
            self.enter_context(logging_redirect_tqdm([logging.getLogger("isotrain")]))

    def show(self, line: Line, is_last: bool) -> None:
        if "loss" in line and line["step"] > self.first_step:
            progress = min(1.0, progress_of(self.state, self.config.train))
            self._show_step(line, 1.0 if is_last else progress)
        results_by_set: dict[str, list[str]] = {}
        for name, value in line.items():
            if name.startswith("eval_"):
                results_by_set.setdefault(name.partition("/")[2], []).append(f"{name} {value:.4f}")
        for eval_set, results in results_by_set.items():
            if eval_set:
                log.info(f"  {', '.join(results)}")
            else:
                log.info(f"Evaluation at step {line['step']}: {', '.join(results)}{self._note_on_best()}")

    def _show_step(self, line: Line, progress: float) -> None:
        runs_left = (1 - progress) / max(progress - self.start_progress, 1e-9)  # in units of this launch so far
        rate = f"{line['tokens_per_second']:,.0f} tok/s"
        time_left = f"{tqdm.format_interval((time.monotonic() - self.start_time) * runs_left)} left"
        epoch = f"epoch {line['epoch']:.2f}"
        if self.bar is None:
            values = [f"{name} {line[name]:.4f}" for name in _LOGGED_METRICS if name in line]
            parts = [
                f"{progress:4.0%}",
                f"step {line['step']}",
                *values,
                f"lr {line['lr']:.2e}",
                epoch,
                rate,
                time_left,
            ]
            log.info(" | ".join(parts))
            return

        last_step = line["step"] + round((line["step"] - self.first_step) * runs_left)
        is_certain = progress == 1 or last_step == self.config.train.max_steps
        steps = f"step {line['step']}/{'' if is_certain else '~'}{last_step}"
        values = [f"{name} {average.add(line[name]):.3f}" for name, average in self.averages.items() if name in line]
        self.bar.n = progress
        self.bar.set_description_str(", ".join([steps, epoch, *values, rate, time_left]))

    def _note_on_best(self) -> str:
        best = self.state.best
        if best is None or self.state.step == 0 or not self.config.goal:
            return ""
        if best.step == self.state.step:
            return " (the best so far)"
        return f" (the best is step {best.step})"

    def show_samples(self, samples: Sequence[Line]) -> None:
        for sample in samples[:_SHOWN_SAMPLES]:
            prompt, answer = _one_line(sample["prompt"]), _one_line(sample["answer"])
            if len(prompt) > _SHOWN_CHARACTERS:
                prompt = "..." + prompt[-_SHOWN_CHARACTERS:]
            if len(answer) > _SHOWN_CHARACTERS or sample["is_cut"]:
                answer = answer[:_SHOWN_CHARACTERS] + "..."
            log.info(f"  Prompt: {prompt}\n  Answer: {answer}")


def _one_line(text: str) -> str:
    return " ".join(text.split())
