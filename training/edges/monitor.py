"""Where a step's metrics go: the run's JSON Lines files, the terminal and the dashboards."""

import json
import logging
import math
import os
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, BinaryIO

from isotrain.checkpoint.edges.files import replace_file
from isotrain.checkpoint.edges.folder import COMPLETIONS, METRICS, SAMPLES
from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError, writing
from isotrain.common.metrics_file import Line, is_evaluated, read_metrics, to_json
from isotrain.training.edges.terminal import Terminal

if TYPE_CHECKING:
    from isotrain.training.options.dashboards import Dashboards

log = logging.getLogger(__name__)

_MOST_UNWRITTEN_STEPS = 100


class Monitor(ExitStack):
    """Every rank has one and calls it alike, but only the first rank writes.

    Lines that can't be written wait for the next step, and go into any checkpoint. Only a fault that lasts sets
    `failure`, which `finish` raises: the other ranks would need a collective in every step to hear of it sooner.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.held: Line | None = None  # the step's line, until its evaluation is in it
        self.unwritten: dict[str, list[Line]] = {COMPLETIONS: [], SAMPLES: [], METRICS: []}
        self.unsent: list[tuple[Line, Sequence[Line]]] = []  # to the dashboards
        self.stored = run.state.unlogged
        self.first_step = self.last_step = -1 if run.starts_folder else run.state.step  # that are logged
        self.last_kept_step: int | None = self.last_step  # until the files are cut back
        self.dashboards: Dashboards | None = None
        self.files: dict[str, BinaryIO] = {}
        self.write_error: UserError | None = None
        self.failure: UserError | None = None
        with run.world.sync_errors():
            if run.world.is_main:
                self._start()

    def _start(self) -> None:
        run = self.run
        run.check_folder()
        self.furthest_step = -1  # that the dashboards have been sent. With `overwrite` they are new ones
        if not run.options.overwrite:
            waiting = run.state.step if run.state.awaits_evaluation else None
            sent = [line["step"] for line in self._read(METRICS) if line["step"] != waiting or is_evaluated(line)]
            self.furthest_step = max([run.record.get("furthest_step", -1), *sent])
        if run.config.train.tensorboard.enable or run.config.train.wandb.enable:
            from isotrain.training.options.dashboards import Dashboards

            self.dashboards = self.enter_context(Dashboards(run, self.furthest_step))
        self.terminal = self.enter_context(Terminal(run))
        self.callback(self._close)
        self._write_out()
        if self.write_error:
            raise self.write_error

    def start_training(self) -> None:
        if self.run.world.is_main:
            self.terminal.start()

    def _read(self, name: str) -> list[Line]:
        """Returns a file's lines, and those that only the checkpoint has."""
        path = self.run.folder / name
        lines = read_metrics(path) if path.exists() else []
        steps = {line["step"] for line in lines}
        return lines + [line for line in self.stored.get(name, []) if line["step"] not in steps]

    def last_line(self) -> Line:
        """Returns the line that was logged for the current step, to be written again with more in it."""
        step = self.run.state.step

        def find() -> Line:
            lines = [line for line in [*self._read(METRICS), *self.unwritten[METRICS]] if line["step"] == step]
            return {name: math.nan if value is None else value for name, value in (lines or [{}])[-1].items()}

        return {"step": step} | self.run.world.on_main(find)

    def hold(self, line: Line, completions: Sequence[Line] | None = None) -> None:
        """Takes the current step's line, or the baseline's, which may grow until `release`."""
        self.held = line
        self._queue(COMPLETIONS, completions or [])

    def release(self, samples: Sequence[Line], is_last: bool) -> None:
        line, self.held = self.held, None
        if line is None or not self.run.world.is_main:
            return
        self._queue(SAMPLES, samples)
        self._queue(METRICS, [line])
        is_sent = self.first_step < self.last_step == line["step"]
        news = {name: line[name] for name in line if name.startswith("eval_") or name == "step" or not is_sent}
        if self.dashboards:
            self.unsent.append((news, samples))
        self.last_step = line["step"]
        self._write_out()
        with suppress(OSError):  # the terminal has gone
            self.terminal.show(news, is_last)
            if samples:
                from isotrain.training.options.samples import show_samples

                show_samples(samples)

    def _queue(self, name: str, lines: Sequence[Line]) -> None:
        step = {"step": self.run.state.step}  # it comes first, and no column of a user's can take its place
        if lines and self.run.world.is_main:
            if self.last_kept_step is None and step["step"] == self.last_step:  # it takes the earlier line's place
                self.last_kept_step = self.last_step
            earlier = [line for line in self.unwritten[name] if line["step"] != step["step"]]
            self.unwritten[name] = earlier + [json.loads(to_json(step | line | step)) for line in lines]

    def _write_out(self, syncs: bool = False) -> None:
        if not (self.run.world.is_main and self.run.has_taken_over):
            return
        try:
            self.run.check_folder()
        except UserError as error:
            self.failure = error
            return
        try:
            self._cut_back()
            for name in self.unwritten:
                with writing(self.run.folder / name):
                    self._append(name, syncs)
            self.write_error = None
        except UserError as error:
            if not self.write_error:
                log.warning(f"{str(error).partition('. ')[0]}. Training goes on, and its lines are kept for later.")
            self.write_error = error
            if len(self.unwritten[METRICS]) > _MOST_UNWRITTEN_STEPS:
                self.failure = error
        while self.dashboards and self.unsent:
            self.dashboards.write(*self.unsent.pop(0))

    def _cut_back(self) -> None:
        """Drops the lines of steps that will be trained or logged again."""
        if self.last_kept_step is None:
            return
        self.run.update_record(furthest_step=self.furthest_step)
        for name, queued in self.unwritten.items():
            if name == SAMPLES and not self.run.has_samples:
                continue
            again = {line["step"] for line in queued}
            lines = self._read(name)
            kept = [line for line in lines if line["step"] <= self.last_kept_step and line["step"] not in again]
            if lines or name == METRICS or (self.run.folder / name).exists():
                with writing(self.run.folder / name):
                    replace_file(self.run.folder / name, "".join(to_json(line) + "\n" for line in kept))
                if name in self.files:
                    self.files.pop(name).close()
        self.last_kept_step = None

    def _append(self, name: str, syncs: bool) -> None:
        """Adds all of a file's waiting lines, or none."""
        content = "".join(to_json(line) + "\n" for line in self.unwritten[name]).encode()
        if content and name not in self.files:
            self.files[name] = open(self.run.folder / name, "ab", buffering=0)  # noqa: SIM115
        if name in self.files:
            file = self.files[name]
            size = file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[file.write(content) :]
                if syncs:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        self.unwritten[name] = []

    def flush(self) -> dict[str, list[Line]]:
        """Puts the lines on disk, and returns those that aren't there, by their file, for a checkpoint to hold."""
        self._write_out(syncs=True)
        if self.dashboards:
            self.dashboards.flush()
        held = [json.loads(to_json(self.held))] if self.held else []
        unlogged = self.unwritten | {METRICS: self.unwritten[METRICS] + held}
        return {name: lines for name, lines in unlogged.items() if lines}

    def finish(self, has_ended: bool) -> None:
        self.flush()
        with self.run.world.sync_errors():
            if error := self.failure or self.write_error:
                raise error
            if has_ended and self.dashboards and self.run.has_taken_over:
                losses = [line["loss"] for line in self._read(METRICS) if line.get("loss") is not None]
                if losses:
                    self.dashboards.write_mean_loss(statistics.fmean(losses), self.run.state.step)

    def _close(self) -> None:
        """A step whose evaluation was cut short is logged without it."""
        if self.held and "loss" in self.held:
            self._queue(METRICS, [self.held])
            self._write_out()
        for file in self.files.values():
            with suppress(OSError):
                file.close()
