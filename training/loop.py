"""The training loop. Every task runs this one."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch.profiler import record_function

from isotrain.checkpoint.edges.format import RunState
from isotrain.checkpoint.edges.run import Run
from isotrain.common.metrics_file import Line
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import parse_lr_scales
from isotrain.data.edges.corpus import Corpus
from isotrain.data.order import ONE_EPOCH
from isotrain.data.rows.encoder import describe_events
from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.model import Model
from isotrain.modeling.options.lora import check_adapters_learn
from isotrain.modeling.options.lr_scales import log_scales
from isotrain.parallel.edges.numerics import scheduled_garbage_collection, seed_everything
from isotrain.parallel.options.bitwise import seed_each_micro_batch
from isotrain.parallel.sharding import begin_micro_batch
from isotrain.training.edges.monitor import Monitor
from isotrain.training.edges.step_end import Checkpointer, StepEnd
from isotrain.training.edges.stopping import must_stop, report_end, stop_requests
from isotrain.training.edges.terminal import log_summary
from isotrain.training.edges.throughput import Speedometer, profiling
from isotrain.training.loader import DataLoader, StepBatch, Steps, StepSource
from isotrain.training.metrics import WEIGHT, Metric, Metrics, without_internal
from isotrain.training.objectives import Objective, language_model
from isotrain.training.optimizer import Optimizer
from isotrain.training.options.evaluation import Evaluator
from isotrain.training.options.expert_load import (
    balance_routers,
    describe_expert_load,
    measure_expert_load,
    warn_if_unbalanced,
)
from isotrain.training.schedule import is_over, next_learning_rate, warn_of_few_steps, warn_of_jump

log = logging.getLogger(__name__)


def run_loop(
    run: Run, model: Model, optimizer: Optimizer, objective: Objective, source: StepSource, corpus: Corpus
) -> bool:
    """Trains until the run ends or is asked to stop, and returns whether there is a finished model to export."""
    config, state, mesh = run.config.train, run.state, model.mesh
    first_step = state.step
    log_scales(model.lm, parse_lr_scales(config.optimizer.lr_scales))
    warn_of_jump(run.checkpoint, state, config)
    warn_if_unbalanced(run.config, model, corpus)
    floor = _floor_of_divergence(run, model, objective, source)
    objective = seed_each_micro_batch(objective, config, lambda: state.step)

    with ExitStack() as stack:
        monitor = stack.enter_context(Monitor(run))
        reason_to_stop = stack.enter_context(stop_requests(mesh.world, config.time_limit_minutes))
        advance_profiler = stack.enter_context(profiling(config.profile, run.folder / "trace.json", mesh.world))
        stack.callback(run.saver.wait)
        checkpointer = Checkpointer(run, model, optimizer, monitor)
        evaluator = Evaluator(run, model, objective, source, corpus, partial(must_stop, mesh.world, reason_to_stop))
        ending = stack.enter_context(StepEnd(run, monitor, evaluator, checkpointer, reason_to_stop))
        ending.resume()
        speedometer = Speedometer(model)
        metrics = Metrics(mesh.world, is_exact=config.bitwise)

        # The first step's data tells how long the run will be.
        steps: Iterator[StepBatch] = stack.enter_context(closing(_steps(source, run, checkpointer)))
        first = next(steps, None)
        log_summary(run, model, corpus, first)
        with speedometer.paused():
            if evaluator.wants_baseline:
                ending.evaluate_baseline()
        if first:
            steps = itertools.chain([first], steps)
            monitor.start_training()

        for step in steps:
            warn_of_few_steps(state, run.config, step)
            lr = next_learning_rate(state, config, step.is_last, step.epoch_share, step.totals["tokens"])
            updates: list[dict[str, Any]] = []
            for micro_batches in step.updates:
                for number, batch in enumerate(micro_batches, 1):
                    guard = nullcontext() if updates else checkpointer.saving_on_error(may_be_alone=True)
                    with guard, record_function("micro-batch"):  # its name in a profile
                        begin_micro_batch(model, config.accelerator.fsdp_config, is_last=number == len(micro_batches))
                        result = objective(model, batch)
                        metrics.add(result.to_metrics(batch, mesh))
                        result.loss.backward()
                step.read_ahead()  # every kernel is queued, so the host is free until the device catches up
                if state.step == 0 and not run.config.model.lora.adapter_path:
                    check_adapters_learn(model.lm)

                # One collective carries the metrics, the gradient's norm, and whether any rank needs to stop.
                needs_stop = bool(reason_to_stop()) or run.saver.has_failed or bool(monitor.failure)
                metrics.add(
                    step.metrics, *step.more_metrics, speedometer.measure(micro_batches), measure_expert_load(model)
                )
                metrics.add({"_squared_norm": Metric(optimizer.squared_gradient_norm(), reduction="sum")})
                metrics.add({"_needs_stop": Metric.sum(needs_stop)})
                update = metrics.reduce()

                # The gradients are sums so far. The step divides them once, by the weight of the whole global batch.
                weight = update[WEIGHT] or 1.0
                update["grad_norm"] = math.sqrt(np.sum(update["_squared_norm"])) / weight
                optimizer.clip_and_step(lr, update["grad_norm"], weight)
                balance_routers(model, update, config.router_bias_rate)
                updates.append(update)

            run.take_over()  # only now that a step has worked does an earlier run give way
            _advance(state, step, updates)
            line = _line(state, step, updates, lr) | speedometer.lap(step, updates)
            state.health.note(line, floor)
            checkpointer.note_finished(step)
            advance_profiler()
            with speedometer.paused():
                ending.end_step(line, step.completions, step.is_last, bool(update["_needs_stop"]))
        ending.end_run()

    report_end(run, first_step, ending.stop_reason)
    return not ending.stop_reason and not config.only_evaluates


def _floor_of_divergence(run: Run, model: Model, objective: Objective, source: StepSource) -> float | None:
    """A model that has diverged knows at best how common each token is. Data in a fixed order may just get harder."""
    if objective is language_model and run.config.data.shuffle and type(source) is DataLoader:
        return math.log(vocab_size(model.lm.config)) / 2
    return None


def _steps(source: StepSource, run: Run, checkpointer: Checkpointer) -> Steps:
    """Yields the source's steps until a limit of the recipe, and prepares the process for each."""
    with closing(source.steps(run.state)) as steps, scheduled_garbage_collection() as collect_garbage:
        while not is_over(run.state, run.config):
            collect_garbage()
            # A seed for each step leaves no random state to save.
            seed_everything(derive_seed(run.config.train.seed, "step", run.state.step, run.world.rank))
            with checkpointer.saving_on_error():
                step = next(steps, None)
            if step is None:
                return
            yield step


def _advance(state: RunState, step: StepBatch, updates: list[dict[str, Any]]) -> None:
    """Counts a finished step in the state that checkpoints store."""
    first_occurrences = {event: count for event, count in step.events.items() if not state.counts[event]}
    first_occurrences["read"] = state.counts["read"] + step.events["read"]
    for event in describe_events(first_occurrences):
        log.info(f"Data, so far: {event}.")
    state.step += 1
    state.epoch_progress += step.epoch_progress
    state.total_tokens += step.totals["tokens"]
    state.counts += step.events
    if all(math.isfinite(update["grad_norm"]) for update in updates):
        state.skipped = 0
    else:
        state.skipped += 1


def _line(state: RunState, step: StepBatch, updates: list[dict[str, Any]], lr: float) -> Line:
    """Makes the step's line of metrics.jsonl. A step of several updates logs the mean of their metrics."""
    values = [without_internal(update) | describe_expert_load(update) for update in updates]
    line: Line = {"step": state.step, "epoch": state.epoch_progress / ONE_EPOCH}
    for name in values[0]:
        line[name] = statistics.fmean(update[name] for update in values if name in update)
    line["lr"] = lr
    for name in ("samples", "tokens", "target_tokens"):
        line[name] = step.totals[name]
    line["total_tokens"] = state.total_tokens
    for source, tokens in step.tokens_by_source.items():
        line[f"tokens/{source}"] = tokens
    if state.skipped:
        line["skipped"] = True
    return line
