"""Where a step's metrics go: the run's JSON Lines files, the terminal and the dashboards."""

import logging
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.checkpoint.files import replace_file
from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError, writing
from isotrain.configs.metrics_file import Line, read_metrics, to_json
from isotrain.training.dashboards import Dashboards
from isotrain.training.schedule import progress_of

log = logging.getLogger(__name__)

_SHOWN_METRICS = ("loss", "reward", "accuracy", "grad_norm")


class Monitor(ExitStack):
    """Every rank has one and calls it alike, but only the first rank writes.

    A write that fails doesn't raise, since the other ranks would need a collective in every step to hear of it. It
    sets `has_failed`, and the next `flush` raises on all ranks.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.metrics_path = run.folder / "metrics.jsonl"
        self.completions_path = run.folder / "completions.jsonl"
        self.files: dict[Path, BinaryIO] = {}
        self.failure: UserError | None = None
        self.losses: list[float] = []
        with run.world.sync_errors():
            if run.world.is_main:
                self._start()

    @property
    def has_failed(self) -> bool:
        return self.failure is not None

    def _start(self) -> None:
        run = self.run
        run.check_folder()
        if run.has_taken_over:
            self._take_over_files()
        self.dashboards = self.enter_context(Dashboards(run, run.record.get("furthest_step", 0)))
        self.terminal = self.enter_context(_Terminal(progress_of(run.state, run.config.train)))

    def take_over(self) -> None:
        """Lets a run with `overwrite` replace the earlier one. Call it before the first step is counted."""
        if self.run.has_taken_over:
            return
        self.run.take_over()
        with self.run.world.sync_errors():
            if self.run.world.is_main:
                self._take_over_files()

    def _take_over_files(self) -> None:
        run = self.run
        earlier_lines = self._cut_back(self.metrics_path)
        if self.completions_path.exists():
            self._cut_back(self.completions_path)
        kept_losses = [line["loss"] for line in earlier_lines if line["step"] <= run.state.step]
        self.losses = [loss for loss in kept_losses if loss is not None]

        furthest_step = max([run.record.get("furthest_step", 0), *(line["step"] for line in earlier_lines)])
        with writing(run.folder):
            run.update_record(furthest_step=furthest_step)

    def _cut_back(self, path: Path) -> list[Line]:
        """Drops the lines of steps that will be trained again, and returns all that the file held."""
        with writing(path):
            lines = read_metrics(path) if path.exists() else []
            kept = [line for line in lines if line["step"] <= self.run.state.step]
            replace_file(path, "".join(to_json(line) + "\n" for line in kept))
        return lines

    def write(self, line: Line, completions: Sequence[Line] | None, is_last: bool) -> None:
        if not self.run.world.is_main or self.has_failed:
            return
        try:
            self.run.check_folder()
            if completions is not None:
                self._append(self.completions_path, completions)
            self._append(self.metrics_path, [line])
        except UserError as error:
            self.failure = error
            return
        if math.isfinite(line["loss"]):
            self.losses.append(line["loss"])
        self.dashboards.write(line, self.run.state.step)
        progress = min(1.0, progress_of(self.run.state, self.run.config.train))
        with suppress(OSError):  # the terminal has gone
            self.terminal.show(line, 1.0 if is_last else progress)

    def _append(self, path: Path, lines: Sequence[Line]) -> None:
        step = {"step": self.run.state.step}
        with writing(path):
            if path not in self.files:
                self.files[path] = self.enter_context(open(path, "ab", buffering=0))  # noqa: SIM115
            for line in lines:
                # The step comes first, and no column of a user's can take its place.
                self.files[path].write(to_json(step | line | step).encode() + b"\n")

    def flush(self) -> None:
        """Puts the lines on disk. It comes before each checkpoint, so that no step which that covers can go missing."""
        with self.run.world.sync_errors():
            if self.failure:
                raise self.failure
            for path, file in self.files.items():
                with writing(path):
                    os.fsync(file.fileno())
            if self.run.world.is_main:
                self.dashboards.flush()

    def finish(self, has_ended: bool) -> None:
        if has_ended and self.run.world.is_main and self.losses:
            self.dashboards.write_mean_loss(statistics.fmean(self.losses), self.run.state.step)
        self.flush()


class _Terminal(ExitStack):
    """Shows a progress bar on a terminal, and elsewhere a line for each step."""

    def __init__(self, progress: float) -> None:
        super().__init__()
        self.start_time, self.start_progress = time.monotonic(), progress
        self.bar: Any = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = self.enter_context(tqdm(total=1.0, initial=progress, bar_format=layout, dynamic_ncols=True))
            self.enter_context(logging_redirect_tqdm([logging.getLogger("isotrain")]))

    def show(self, line: Line, progress: float) -> None:
        seconds_per_run = (time.monotonic() - self.start_time) / max(progress - self.start_progress, 1e-9)
        parts = {"step": f"step {line['step']}"}
        for name in _SHOWN_METRICS:
            if name in line:
                parts[name] = f"{name} {line[name]:.4f}"
        parts["lr"] = f"lr {line['lr']:.2e}"
        parts["speed"] = f"{line['tokens_per_second']:,.0f} tok/s"
        parts["left"] = f"{tqdm.format_interval(seconds_per_run * (1 - progress))} left"

        if self.bar is None:
            log.info(f"{progress:4.0%} | " + " | ".join(parts.values()))
        else:
            del parts["lr"], parts["grad_norm"]  # to leave room for the bar
            self.bar.n = progress
            self.bar.set_description_str(", ".join(parts.values()))

        results = [f"{name} {value:.4f}" for name, value in line.items() if name.startswith("eval_")]
        if results:
            log.info(f"Evaluation at step {line['step']}: {', '.join(results)}")
