"""Where a step's metrics go: the run's JSON Lines files, the terminal and the dashboards."""

import math
import os
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from isotrain.checkpoint.files import replace_file
from isotrain.checkpoint.folder import SAMPLES
from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError, writing
from isotrain.configs.metrics_file import Line, read_metrics, to_json
from isotrain.training.dashboards import Dashboards
from isotrain.training.terminal import Terminal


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
        self.samples_path = run.folder / SAMPLES
        self.baseline: tuple[Line, Sequence[Line]] | None = None  # while it waits for the folder to be taken over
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
        self.dashboards = self.enter_context(Dashboards(run, run.record.get("furthest_step", -1)))
        self.terminal = self.enter_context(Terminal(run))

    def start_training(self) -> None:
        if self.run.world.is_main:
            self.terminal.start()

    def take_over(self) -> None:
        """Lets a run with `overwrite` replace the earlier one. Call it before the first step is counted."""
        if self.run.has_taken_over:
            return
        self.run.take_over()
        with self.run.world.sync_errors():
            if self.run.world.is_main:
                self._take_over_files()
                if self.baseline:
                    self._record(self.baseline[0], None, self.baseline[1])

    def _take_over_files(self) -> None:
        run = self.run
        earlier_lines = self._cut_back(self.metrics_path)
        if self.completions_path.exists():
            self._cut_back(self.completions_path)
        if run.has_samples and self.samples_path.exists():
            self._cut_back(self.samples_path)
        kept_losses = [line.get("loss") for line in earlier_lines if self._keeps(line)]
        self.losses = [loss for loss in kept_losses if loss is not None]

        furthest_step = max([run.record.get("furthest_step", -1), *(line["step"] for line in earlier_lines)])
        with writing(run.folder):
            run.update_record(furthest_step=furthest_step)

    def _cut_back(self, path: Path) -> list[Line]:
        """Drops the lines of steps that will be trained again, and returns all that the file held."""
        with writing(path):
            lines = read_metrics(path) if path.exists() else []
            kept = filter(self._keeps, lines)
            replace_file(path, "".join(to_json(line) + "\n" for line in kept))
        return lines

    def _keeps(self, line: Line) -> bool:
        return not self.run.starts_folder and line["step"] <= self.run.state.step

    def write(self, line: Line, completions: Sequence[Line] | None, samples: Sequence[Line], is_last: bool) -> None:
        """Logs a step, or the baseline, whose line has no loss."""
        if not self.run.world.is_main or self.has_failed:
            return
        if self.run.has_taken_over:
            self._record(line, completions, samples)
        else:
            self.baseline = (line, samples)
        with suppress(OSError):  # the terminal has gone
            self.terminal.show(line, is_last)
            self.terminal.show_samples(samples)

    def _record(self, line: Line, completions: Sequence[Line] | None, samples: Sequence[Line]) -> None:
        step = line["step"]
        try:
            self.run.check_folder()
            if completions is not None:
                self._append(self.completions_path, completions)
            if samples:
                self._append(self.samples_path, samples)
            self._append(self.metrics_path, [line])
        except UserError as error:
            self.failure = error
            return
        if math.isfinite(line.get("loss", math.nan)):
            self.losses.append(line["loss"])
        if samples:
            self.dashboards.write_samples(samples, step)
        self.dashboards.write(line, step)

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
