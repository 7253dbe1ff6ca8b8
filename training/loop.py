"""The training loop. Every task runs this one."""

import logging
import math
import time
from contextlib import ExitStack

from isotrain.checkpoint.format import RunState
from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError
from isotrain.configs.schema import TrainConfig
from isotrain.configs.seeds import derive_seed
from isotrain.data.corpus import Corpus
from isotrain.data.encoder import describe_events
from isotrain.data.reader import EPOCH_TICKS
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.numerics import seed_everything
from isotrain.training.feed import Feed
from isotrain.training.monitor import Monitor
from isotrain.training.objectives import Objective
from isotrain.training.optimizer import Optimizer, learning_rate
from isotrain.training.step import evaluate, train_step
from isotrain.training.stopping import stop_requests
from isotrain.training.throughput import Flops, peak_flops, peak_memory_gib, profiling

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3


def progress_of(state: RunState, config: TrainConfig) -> float:
    """Packing leaves the number of steps unknown, so the schedule follows this instead."""
    by_steps = state.step / config.max_steps if config.max_steps else 0.0
    return max(by_steps, state.ticks / (config.epochs * EPOCH_TICKS) if config.epochs else 0.0)


def is_over(state: RunState, run: Run) -> bool:
    """A whole number of epochs of one source ends when the lanes run dry, which leaves no row out."""
    config = run.config.train
    if config.epochs and config.epochs % 1 == 0 and len(run.config.data.weights) < 2:
        return state.step >= (config.max_steps or math.inf)
    return progress_of(state, config) >= 1 - 1e-10  # ticks are rounded down


def train(run: Run, model: Model, optimizer: Optimizer, corpus: Corpus, objective: Objective, mesh: Mesh) -> bool:
    """Returns whether the run reached its end, rather than being asked to stop."""
    config, state, world = run.config.train, run.state, mesh.world
    feed, flops, peak = Feed(run.config, corpus, model, mesh), Flops(model), peak_flops(world.device, model.dtype)
    is_last, stop = is_over(state, run), None
    with ExitStack() as stack:
        with world.together():
            monitor = stack.enter_context(Monitor(run, progress_of(state, config))) if world.is_main else None
        stop_reason = stack.enter_context(stop_requests(world, config.time_limit_minutes))
        steps = stack.enter_context(feed.open(state.lanes))
        stack.callback(run.saver.wait)
        profile_step = stack.enter_context(profiling(config.profile, run.folder / "trace.json", world))
        clock = time.perf_counter()
        while not is_last and not stop:
            asked = time.perf_counter()
            fed = next(steps)
            waited = time.perf_counter() - asked
            lr = learning_rate(config.optimizer, state.step, progress_of(state, config))
            state.ticks += fed.totals["ticks"]
            for event in describe_events({name: count for name, count in fed.counts.items() if not state.counts[name]}):
                log.info(f"Data, so far: {event}.")  # each kind when it first occurs, and all again at the end
            state.counts += fed.counts
            if not fed.totals["samples"]:
                is_last = not fed.totals["has_more"] or (not state.step and state.ticks >= 2 * EPOCH_TICKS)
                continue

            seed_everything(derive_seed(config.seed, "step", state.step, world.rank))
            metrics = train_step(model, optimizer, objective, fed.batches, lr, mesh, config)
            state.step += 1
            state.skipped = 0 if math.isfinite(metrics["grad_norm"]) else state.skipped + 1
            is_last = is_over(state, run) or not fed.totals["has_more"]
            seconds = time.perf_counter() - clock
            clock += seconds
            profile_step()

            line = {"step": state.step, "epoch": state.ticks / EPOCH_TICKS, **metrics, "lr": lr}
            line |= {name: fed.totals[name] for name in ("samples", "tokens", "target_tokens")}
            line |= {"step_seconds": seconds, "data_seconds": waited, "tokens_per_second": line["tokens"] / seconds}
            if peak:
                done = feed.total({"flops": int(sum(map(flops.of, fed.batches)))})["flops"]
                line["mfu"] = done / (seconds * peak * world.size)
            line["peak_memory_gib"] = world.max(peak_memory_gib(world.device))
            if state.skipped:
                line["skipped"] = True
                log.warning(f"Step {state.step} was skipped: its gradient is not finite.")
            if corpus.eval_sets and (is_last or _is_due(state.step, config.eval_steps)):
                line |= evaluate(model, objective, feed)

            with world.together():
                if monitor:
                    monitor.write(line, 1.0 if is_last else progress_of(state, config))
            if state.skipped >= min(MAX_SKIPPED_STEPS, state.step if is_last else math.inf):
                raise UserError(
                    f"The gradient was not finite in {state.skipped} step(s) in a row, up to step {state.step}. "
                    "Lower train.optimizer.lr or add a warm-up, and resume from an earlier checkpoint."
                )
            if world.max(bool(stop_reason()) or run.saver.has_failed):
                run.saver.wait()
                stop = next(filter(None, world.gather(stop_reason())))
            # Saves of a run that is going wrong would push out the good checkpoints.
            is_due = _is_due(state.step, config.checkpoint.save_steps) and not state.skipped
            if config.checkpoint.save_steps and (is_due or is_last or stop):
                if monitor:
                    monitor.flush()
                lanes = [lane.to_json() for lane in fed.local.snapshots if mesh.counts_rows]
                run.save(model.lm, optimizer.state, lanes, is_last=is_last or bool(stop))
        if monitor and is_last:
            monitor.finish()

    events = describe_events(state.counts)
    if not state.step:
        raise UserError(
            f"The data gives nothing to learn ({'; '.join(events)}). See what is read with `isotrain inspect`, "
            "and check data.max_seq_len."
        )
    for event in events:
        log.info(f"Data: {event}.")
    if not is_last:
        resume = (
            "Run the same command to go on" if config.checkpoint.save_steps else "save_steps is 0: nothing was saved"
        )
        log.info(f"Stopped at step {state.step}, for {stop}. {resume}.")
    return is_last


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
