"""What a run reports: its JSON Lines files, and on the terminal its summary, its progress and how it ended."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.checkpoint.edges.files import flush, partial_of
from isotrain.checkpoint.edges.run import COMPLETIONS, METRICS, SAMPLES, Run
from isotrain.common.errors import UserError, writing
from isotrain.common.metrics_file import Line, MovingAverage, iter_metrics, to_json
from isotrain.data.encoder import describe_events
from isotrain.data.order import ONE_EPOCH
from isotrain.modeling.edges.meta_model import count_parameters
from isotrain.training.job import Job
from isotrain.training.loader import StepBatch
from isotrain.training.schedule import progress_of

if TYPE_CHECKING:
    from isotrain.training.options.dashboards import Dashboards

log = logging.getLogger(__name__)

_MOST_UNWRITTEN_STEPS = 100
_SHOWN_METRICS = ("loss", "reward", "teacher_kl", "accuracy", "grad_norm")
_SMOOTHING = 0.9


class LogFile:
    """A JSON Lines file in the order of steps. Its lines after `last_step` are dropped, as those steps come again.

    `unlogged` has the lines that weren't on disk when the checkpoint was saved.
    """

    def __init__(self, path: Path, last_step: int, unlogged: list[Line]) -> None:
        self.path, self.last_step, self.needs_cut = path, last_step, True
        self.file: BinaryIO | None = None
        self.waiting: list[Line] = []
        if unlogged:
            written = max((line["step"] for line in self.read()), default=-1)
            self.waiting = [line for line in unlogged if written < line["step"] <= last_step]

    def read(self) -> Iterator[Line]:
        if self.path.exists():
            yield from iter_metrics(self.path)

    def add(self, step: int, lines: Sequence[Line]) -> None:
        """The lines take the place of any earlier ones of their step."""
        if not lines:
            return
        if step <= self.last_step:
            self.last_step, self.needs_cut = step - 1, True
        self.waiting = [line for line in self.waiting if line["step"] != step]
        first = {"step": step}  # it comes first, and no column of a user's can take its place
        self.waiting += [json.loads(to_json(first | line | first)) for line in lines]

    def write(self, syncs: bool) -> None:
        """Adds all the waiting lines, or none."""
        if self.needs_cut and (self.path.exists() or self.path.name == METRICS):
            self.close()
            with partial_of(self.path).open("w", encoding="utf-8") as copy:
                copy.writelines(to_json(line) + "\n" for line in self.read() if line["step"] <= self.last_step)
            flush(partial_of(self.path))
            partial_of(self.path).replace(self.path)
        self.needs_cut = False
        if self.waiting and self.file is None:
            self.file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        if self.file is None:
            return
        content = "".join(to_json(line) + "\n" for line in self.waiting).encode()
        size = self.file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[self.file.write(content) :]
            if syncs:
                os.fsync(self.file.fileno())
        except OSError:
            self.file.truncate(size)
            raise
        if self.waiting:
            self.last_step, self.waiting = self.waiting[-1]["step"], []

    def close(self) -> None:
        file, self.file = self.file, None
        with suppress(OSError):
            if file:
                file.close()


class Monitor:
    """Every rank has one and calls it alike, but only the first rank writes, and only once the folder is this run's.

    Lines that can't be written wait for the next step, and go into any checkpoint. Only a fault that lasts sets
    `failure`, which `finish` raises: the other ranks would need a collective in every step to hear of it sooner.
    """

    def __init__(self, run: Run, resources: ExitStack) -> None:
        self.run, self.terminal = run, Terminal(run, resources)
        self.held: Line | None = None  # the step's line, until its evaluation is in it
        self.shown_step: int | None = None
        self.files: dict[str, LogFile] = {}
        self.dashboards: Dashboards | None = None
        self.write_error: UserError | None = None
        self.failure: UserError | None = None
        with run.world.sync_errors():
            if run.world.is_main:
                self._open(resources)

    def _open(self, resources: ExitStack) -> None:
        run = self.run
        run.check_folder()
        last_step = -1 if run.starts_folder else run.state.step
        for name in (COMPLETIONS, SAMPLES, METRICS) if run.has_samples else (COMPLETIONS, METRICS):
            file = LogFile(run.folder / name, last_step, run.state.unlogged.get(name, []))
            self.files[name] = resources.enter_context(closing(file))
        if run.config.train.tensorboard.enable or run.config.train.wandb.enable:
            from isotrain.training.options.dashboards import Dashboards

            self.dashboards = Dashboards(run, self.files[METRICS].read(), resources)
        resources.callback(self._log_held_line)
        self._write()
        if self.write_error:
            raise self.write_error

    def last_line(self) -> Line:
        """Returns the line that was logged for the current step, to be written again with more in it."""
        step = self.run.state.step

        def find() -> Line:
            file = self.files[METRICS]
            lines = [line for part in (file.read(), file.waiting) for line in part if line["step"] == step]
            return {name: math.nan if value is None else value for name, value in (lines or [{}])[-1].items()}

        return {"step": step} | self.run.world.on_main(find)

    def hold(self, line: Line, completions: Sequence[Line] = ()) -> None:
        """Takes the current step's line, or the baseline's, which may grow until `release`."""
        self.held = line
        self._add(COMPLETIONS, completions)

    def release(self, samples: Sequence[Line], is_last: bool) -> None:
        line, self.held = self.held, None
        if line is None or not self.run.world.is_main:
            return
        self._add(SAMPLES, samples)
        self._add(METRICS, [line])
        if line["step"] == self.shown_step:  # only its evaluation is new
            line = {name: value for name, value in line.items() if name == "step" or name.startswith("eval_")}
        self.shown_step = line["step"]
        if self.dashboards:
            self.dashboards.add(line, samples)
        self._write()
        with suppress(OSError):  # the terminal has gone
            self.terminal.show(line, is_last)
            if samples:
                from isotrain.training.options.evaluation import show_samples

                show_samples(samples)

    def flush(self) -> dict[str, list[Line]]:
        """Puts the lines on disk, and returns those that aren't there, by their file, for a checkpoint to hold."""
        self._write(syncs=True)
        unlogged = {name: list(file.waiting) for name, file in self.files.items() if file.waiting}
        if self.held:
            unlogged.setdefault(METRICS, []).append(json.loads(to_json(self.held)))
        return unlogged

    def finish(self, has_ended: bool) -> None:
        self.flush()
        with self.run.world.sync_errors():
            if error := self.failure or self.write_error:
                raise error
            if has_ended and self.dashboards and self.run.has_taken_over:
                self.dashboards.send_mean_loss(self.files[METRICS].read())

    def _add(self, name: str, lines: Sequence[Line]) -> None:
        if name in self.files:
            self.files[name].add(self.run.state.step, lines)

    def _write(self, syncs: bool = False) -> None:
        if not (self.run.world.is_main and self.run.has_taken_over):
            return
        try:
            self.run.check_folder()
        except UserError as error:
            self.failure = error
            return
        try:
            if self.dashboards:
                self.dashboards.send()
            for file in self.files.values():
                with writing(file.path):
                    file.write(syncs)
            self.write_error = None
        except UserError as error:
            if not self.write_error:
                log.warning(f"{str(error).partition('. ')[0]}. Training goes on, and its lines are kept for later.")
            self.write_error = error
            if len(self.files[METRICS].waiting) > _MOST_UNWRITTEN_STEPS:
                self.failure = error

    def _log_held_line(self) -> None:
        """A step whose evaluation was cut short is logged without it."""
        if self.held and "loss" in self.held:
            self._add(METRICS, [self.held])
            self._write()


class Terminal:
    """Shows a progress bar on a terminal, and elsewhere a line for each step."""

    def __init__(self, run: Run, resources: ExitStack) -> None:
        self.run, self.resources = run, resources
        self.first_step, self.start_progress = run.state.step, progress_of(run.state, run.config.train)
        self.averages = {name: MovingAverage(_SMOOTHING) for name in (run.config.watched_metric, "accuracy")}
        self.bar: Any = None

    def start(self) -> None:
        """Starts the clock and the bar. What came before the first step says nothing of how long the rest takes."""
        self.start_time = time.monotonic()
        if self.run.world.is_main and sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            bar = tqdm(total=1.0, initial=self.start_progress, bar_format=layout, dynamic_ncols=True)
            self.bar = self.resources.enter_context(bar)
            self.resources.enter_context(logging_redirect_tqdm([logging.getLogger("isotrain")]))

    def show(self, line: Line, is_last: bool) -> None:
        state, config = self.run.state, self.run.config
        if "loss" in line and line["step"] > self.first_step:
            self._show_step(line, 1.0 if is_last else min(1.0, progress_of(state, config.train)))
        if results := [f"{name} {value:.4f}" for name, value in line.items() if name.startswith("eval_")]:
            best = f" (the best is step {state.best.step})" if state.best and config.goal else ""
            log.info(f"Evaluation at step {line['step']}: {', '.join(results)}{best}")

    def _show_step(self, line: Line, progress: float) -> None:
        runs_left = (1 - progress) / max(progress - self.start_progress, 1e-9)  # in units of this launch so far
        time_left = tqdm.format_interval((time.monotonic() - self.start_time) * runs_left)
        step, epoch = f"step {line['step']}", f"epoch {line['epoch']:.2f}"
        pace = [f"{line['tokens_per_second']:,.0f} tok/s", f"{time_left} left"]
        if self.bar is None:
            values = [f"{name} {line[name]:.4f}" for name in _SHOWN_METRICS if name in line]
            log.info(" | ".join([f"{progress:4.0%}", step, *values, f"lr {line['lr']:.2e}", epoch, *pace]))
            return
        last_step = line["step"] + round((line["step"] - self.first_step) * runs_left)
        about = "" if progress == 1 or last_step == self.run.config.train.max_steps else "~"
        values = [f"{name} {average.add(line[name]):.3f}" for name, average in self.averages.items() if name in line]
        self.bar.n = progress
        self.bar.set_description_str(", ".join([f"{step}/{about}{last_step}", epoch, *values, *pace]))


def log_summary(job: Job, first_step: StepBatch | None) -> None:
    """Says what start-up has found and chosen. `first_step` is None if there is nothing to train."""
    config, model = job.config, job.model
    total = count_parameters(model.lm)
    trained = sum(parameter.numel() for parameter in model.lm.parameters() if parameter.requires_grad)
    weights = "" if config.model.model_path else ", from random weights"
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    precision = "fp32" if model.dtype == torch.float32 else "bf16, with fp32 updates"
    facts = {
        "Model": f"{config.model.source} ({type(model.lm).__name__}){weights}",
        "Parameters": f"{total:,}, of which {trained:,} train ({trained / total:.2%})",
        "Device": f"{model.world.size} x {device}, in {precision}",
        "Layout": _describe_layout(job),
        "Attention": model.path.describe_attention(),
        "Data": _describe_data(job),
        "Steps": _describe_steps(job.run, first_step) if first_step else "none",
        "Folder": job.run.folder,
    }
    log.info("\n".join(["", *(f"  {name + ':':>11} {text}" for name, text in facts.items()), ""]))


def _describe_layout(job: Job) -> str:
    train, mesh = job.config.train, job.model.mesh
    sharding = "ZeRO-3" if train.accelerator.fsdp_config.reshard_after_forward else "ZeRO-2"
    if mesh.dp_replicate == mesh.world.size:
        sharding = "one rank" if mesh.world.size == 1 else "DDP"
    sizes = {"replicas": mesh.dp_replicate, "Ulysses": mesh.sequence_size, "experts": mesh.ep_size}
    parts = [f"{name} over {size}" for name, size in sizes.items() if size > 1]
    return ", ".join([sharding, *parts, f"micro-batches of {train.micro_batch_size}"])


def _describe_data(job: Job) -> str:
    corpus = job.corpus
    parts = [corpus.survey.format]
    if corpus.trains_on_chats:
        choice = corpus.text_tokenizer.template_choice
        parts.append(f"template {choice}" if choice else "the tokenizer's template")
    if corpus.hold_out:
        parts.append(str(corpus.hold_out))
    return "; ".join(parts)


def _describe_steps(run: Run, step: StepBatch) -> str:
    """Estimates the step at which the run ends, if those to come are like the next."""
    state, train = run.state, run.config.train
    steps_left = []
    if train.max_tokens:
        steps_left.append((train.max_tokens - state.total_tokens) / max(step.totals["tokens"], 1))
    if train.epochs and step.epoch_share:
        steps_left.append((train.epochs - state.epoch_progress / ONE_EPOCH) / step.epoch_share)
    steps = min([train.max_steps or math.inf, *(state.step + math.ceil(left - 0.01) for left in steps_left)])
    if step.is_last:
        steps = state.step + 1
    length = f"{steps:,}" if steps == train.max_steps else f"about {steps:,}"
    if math.isinf(steps):
        length = f"for {train.epochs:g} epoch(s)"
    return f"{length}, of about {step.totals['tokens']:,} tokens in {train.global_batch_size:,} rows each"


def log_end(run: Run, first_step: int, stop_reason: str | None) -> None:
    """Says what happened to the data's rows, which step was the best, and why the run stopped if it did."""
    step, best, train = run.state.step, run.state.best, run.config.train
    stops_early = run.state.has_run_out_of(train.early_stopping_patience)
    if step == first_step and run.is_explicit and (run.starts_folder or not run.has_taken_over) and not stop_reason:
        limits = "early_stopping_patience" if stops_early else "max_steps, num_train_epochs or max_tokens"
        raise UserError(
            f"The checkpoint, at step {step}, leaves nothing to train: it has reached train.{limits}, "
            "counted from the start of the first run."
        )
    if step == first_step and run.has_taken_over and train.max_steps and step > train.max_steps:
        log.warning(f"The checkpoint is at step {step}, already past train.max_steps, so the run ends there.")
    for event in describe_events(run.state.counts):
        log.info(f"Data: {event}.")
    if stops_early:
        log.info(f"Stopped early at step {step}, after {train.early_stopping_patience} evaluation(s) with no new best.")
    if best and run.config.goal:
        log.info(f"The best step is {best.step}, with {best.metric} {best.value:.4f}.")
    if stop_reason:
        log.info(f"Stopped at step {step}, for {stop_reason}.")
        if not run.options.saves:
            log.info("Nothing was saved, since train.checkpoint.save_steps is 0.")
        elif run.options.overwrite:  # the same command would start afresh
            log.info("Run it without train.checkpoint.overwrite to go on.")
