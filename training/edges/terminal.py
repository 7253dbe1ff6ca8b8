"""What a run prints: its summary, its progress, its evaluations and how it ended."""

import logging
import math
import sys
import time
from contextlib import ExitStack
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import Line, MovingAverage
from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.data.encoder import describe_events
from isotrain.modeling.edges.meta_model import count_parameters
from isotrain.modeling.model import Model
from isotrain.training.job import Job
from isotrain.training.loader import StepBatch
from isotrain.training.schedule import expected_steps, progress_of

log = logging.getLogger(__name__)

_LOGGED_METRICS = ("loss", "reward", "teacher_kl", "accuracy", "grad_norm")
_SMOOTHING = 0.9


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


def log_summary(job: Job, first_step: StepBatch | None) -> None:
    """`first_step` is None if there is nothing to train."""
    config, run, model = job.config, job.run, job.model
    lines = {
        "Model": _describe_model(config, model),
        "Parameters": _describe_parameters(config, model),
        "Device": _describe_device(model),
        "Layout": _describe_layout(config, model),
        "Attention": model.path.describe_attention(),
        "Data": _describe_data(job.corpus),
    }
    if first_step:
        lines["Steps"] = _describe_steps(run, first_step)
    lines["Folder"] = str(run.folder)
    log.info("\n".join(["", *(f"  {name + ':':>11} {text}" for name, text in lines.items()), ""]))


def _describe_model(config: Config, model: Model) -> str:
    text = f"{config.model.source} ({type(model.lm).__name__})"
    if not config.model.model_path:
        text += ", from random weights"
    return text


def _describe_parameters(config: Config, model: Model) -> str:
    total = count_parameters(model.lm)
    trained = sum(parameter.numel() for parameter in model.lm.parameters() if parameter.requires_grad)
    if trained == total:
        return f"{total:,}, all of which train"
    text = f"{total:,}, of which {trained:,} train ({trained / total:.2%})"
    if config.model.lora.quantize:
        return f"{text}; LoRA on a base in {config.model.lora.quantize}"
    if config.model.lora.enable:
        return f"{text}; LoRA"
    return text


def _describe_device(model: Model) -> str:
    name = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    precision = "fp32" if model.dtype == torch.float32 else "bf16, with fp32 updates"
    return f"{model.world.size} x {name}, in {precision}"


def _describe_layout(config: Config, model: Model) -> str:
    train, mesh = config.train, model.mesh
    fsdp = train.accelerator.fsdp_config
    sharding = "ZeRO-3" if fsdp.reshard_after_forward else "ZeRO-2"
    if mesh.world.size == 1:
        parts = ["one rank"]
    elif mesh.dp_replicate == mesh.world.size:
        parts = ["DDP"]
    elif mesh.dp_replicate > 1:
        parts = [f"HSDP with {mesh.dp_replicate} replicas in {sharding}"]
    else:
        parts = [f"FSDP2 in {sharding}"]
    if mesh.sequence_size > 1:
        parts.append(f"Ulysses over {mesh.sequence_size}")
    if mesh.ep_size > 1:
        parts.append(f"experts over {mesh.ep_size}")
    if fsdp.offload:
        parts.append("offload")
    if train.gradient_checkpointing.enable:
        parts.append("recomputation")
    parts.append(f"micro-batches of {train.micro_batch_size}")
    if train.bitwise:
        parts.append("bitwise")
    return ", ".join(parts)


def _describe_data(corpus: Corpus) -> str:
    parts = [corpus.survey.format]
    if corpus.trains_on_chats and corpus.text_tokenizer.template_choice:
        parts.append(f"template {corpus.text_tokenizer.template_choice}")
    elif corpus.trains_on_chats:
        parts.append("the tokenizer's template")
    if corpus.hold_out:
        parts.append(str(corpus.hold_out))
    return "; ".join(parts)


def _describe_steps(run: Run, step: StepBatch) -> str:
    train = run.config.train
    steps = expected_steps(run.state, train, step)
    if math.isinf(steps):
        length = f"for {train.epochs:g} epoch(s)"
    elif steps == train.max_steps:
        length = f"{steps:,}"
    else:
        length = f"about {steps:,}"
    if run.state.step:
        length += f" ({run.state.step:,} are done)"
    return f"{length}, of about {step.totals['tokens']:,} tokens in {train.global_batch_size:,} rows each"


def log_end(run: Run, first_step: int, stop_reason: str | None) -> None:
    """Says what happened to the data's rows, which step was the best, and how to go on if the run was stopped."""
    step, max_steps = run.state.step, run.config.train.max_steps
    best, patience = run.state.best, run.config.train.early_stopping_patience
    stops_early = run.state.has_run_out_of(patience)
    if step == first_step and run.is_explicit and (run.starts_folder or not run.has_taken_over) and not stop_reason:
        advice = "Raise train.max_steps, num_train_epochs or max_tokens: all count from the start of the first run"
        if stops_early:
            advice = "It has stopped early, so raise train.early_stopping_patience"
        raise UserError(f"The checkpoint, at step {step}, leaves nothing to train. {advice}.")
    if step == first_step and run.has_taken_over and max_steps and step > max_steps:
        log.warning(f"The checkpoint is at step {step}, already past train.max_steps, so the run ends there.")
    for event in describe_events(run.state.counts):
        log.info(f"Data: {event}.")
    if stops_early:
        log.info(f"Stopped early at step {step}, after {patience} evaluation(s) with no new best.")
    if best and run.config.goal:
        log.info(f"The best step is {best.step}, with {best.metric} {best.value:.4f}.")
    if stop_reason is None:
        return

    if not run.options.saves:
        advice = "save_steps is 0, so nothing was saved"
    elif run.options.overwrite:
        advice = "Run it without train.checkpoint.overwrite to go on"
    else:
        advice = "Run the same command to go on"
    log.info(f"Stopped at step {step}, for {stop_reason}. {advice}.")
