"""The training loop. Every task runs this one."""

import logging
import math
import statistics
from contextlib import ExitStack

from isotrain.checkpoint.format import RunState
from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError
from isotrain.configs.schema import TrainConfig
from isotrain.configs.seeds import derive_seed
from isotrain.data.corpus import Corpus
from isotrain.data.reader import ONE_EPOCH
from isotrain.data.rows.encoder import describe_events
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.numerics import scheduled_garbage_collection, seed_everything
from isotrain.parallel.sharding import reshard
from isotrain.training.feed import Explore, Fed, Feed
from isotrain.training.monitor import Monitor
from isotrain.training.objectives import Objective
from isotrain.training.optimizer import Optimizer, learning_rate
from isotrain.training.step import evaluate, train_step
from isotrain.training.stopping import stop_requests
from isotrain.training.throughput import Speedometer, profiling

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3


def progress_of(state: RunState, config: TrainConfig) -> float:
    """Packing leaves the number of steps unknown, so the schedule follows this instead."""
    by_steps = state.step / config.max_steps if config.max_steps else 0.0
    return max(by_steps, state.epoch_progress / (config.epochs * ONE_EPOCH) if config.epochs else 0.0)


def is_over(state: RunState, run: Run) -> bool:
    """A whole number of epochs of one source ends when the lanes run dry, which leaves no row out."""
    config = run.config.train
    if config.epochs and config.epochs % 1 == 0 and len(run.config.data.weights) < 2:
        return state.step >= (config.max_steps or math.inf)
    return progress_of(state, config) >= 1 - 1e-10  # ticks are rounded down


def train(
    run: Run,
    model: Model,
    optimizer: Optimizer,
    corpus: Corpus,
    objective: Objective,
    mesh: Mesh,
    explore: Explore | None = None,
) -> bool:
    """Returns whether the run reached its end, rather than being asked to stop."""
    config, state, world = run.config.train, run.state, mesh.world
    feed = Feed(run.config, corpus, model, mesh, explore)
    feed.check_eval_sets()
    first_step, first_ticks, is_last, stop = state.step, state.epoch_progress, is_over(state, run), None
    unsaved: Fed | None = None

    def save(fed: Fed, is_final: bool) -> None:
        if monitor:
            monitor.flush()
        reshard(model)  # a failure may come between forward passes
        lanes = [lane.to_json() for lane in fed.local.snapshots if mesh.is_first_in_sequence_group]
        run.save(model.lm, optimizer.state, lanes, is_final)

    with ExitStack() as stack:
        with world.sync_errors():
            monitor = stack.enter_context(Monitor(run, progress_of(state, config))) if world.is_main else None
        stop_reason = stack.enter_context(stop_requests(world, config.time_limit_minutes))
        steps = stack.enter_context(feed.open(state.lanes))
        profile_step = stack.enter_context(profiling(config.profile, run.folder / "trace.json", world))
        stack.callback(run.saver.wait)
        collect_garbage = stack.enter_context(scheduled_garbage_collection())
        speedometer = Speedometer(model, feed)

        while not is_last and not stop:
            collect_garbage()
            seed_everything(derive_seed(config.seed, "step", state.step, world.rank))
            try:
                fed = feed.complete(next(steps))
            except UserError:  # a broken row, a lost connection or a failing reward should not cost the steps before it
                if unsaved:
                    save(unsaved, is_final=True)
                raise
            lr = learning_rate(config.optimizer, state.step, progress_of(state, config))
            _count_data(state, fed)
            if not fed.totals["samples"]:
                if state.step == first_step and state.epoch_progress - first_ticks >= 2 * ONE_EPOCH:
                    raise _nothing_to_learn(state)
                is_last = not fed.totals["has_more"]
                unsaved = unsaved and fed
                continue
            if not state.step and not lr:
                lr = _first_rate(config, fed)

            updates = [
                train_step(model, optimizer, objective, fed.batches, lr, mesh, config, fed.read_ahead)
                for _ in range(fed.passes)
            ]
            metrics = {name: statistics.fmean(x[name] for x in updates) for name in updates[0]} | fed.means.values()
            state.step += 1
            state.skipped = 0 if math.isfinite(metrics["grad_norm"]) else state.skipped + 1
            is_last = is_over(state, run) or not fed.totals["has_more"]
            profile_step()

            line = {"step": state.step, "epoch": state.epoch_progress / ONE_EPOCH, **metrics, "lr": lr}
            line |= {name: fed.totals[name] for name in ("samples", "tokens", "target_tokens")} | speedometer.lap(fed)
            line |= {"skipped": True} if state.skipped else {}
            failure = None
            try:
                if corpus.eval_sets and (is_last or _is_due(state.step, config.eval_steps)):
                    line |= evaluate(model, objective, feed)
            except UserError as error:  # the step is logged and saved first
                failure = error
            with world.sync_errors():
                if monitor:
                    monitor.write(line, 1.0 if is_last else progress_of(state, config), fed.examples)
            _check_skipped(state, is_last)

            if world.max(bool(stop_reason()) or run.saver.has_failed):
                run.saver.wait()
                stop = next(filter(None, world.gather(stop_reason())))
            unsaved = fed if config.checkpoint.save_steps else None
            # Saves of a run that is going wrong would push out the good checkpoints.
            is_final = bool(is_last or stop or failure)
            if unsaved and (is_final or (_is_due(state.step, config.checkpoint.save_steps) and not state.skipped)):
                save(fed, is_final)
                unsaved = None
            if failure:
                raise failure
        if monitor and is_last:
            monitor.finish()

    _report_end(run, first_step, None if is_last else stop)
    return is_last


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _first_rate(config: TrainConfig, fed: Fed) -> float:
    """A warm-up starts at zero, so a run of one step would learn nothing."""
    if config.optimizer.lr and not fed.totals["has_more"]:
        log.warning("All the data fits one step, which gets no warm-up. Lower train.global_batch_size for more steps.")
        return config.optimizer.lr
    if config.optimizer.lr and config.max_steps == 1:
        log.warning("The only step is the warm-up's first, with a learning rate of 0, so the model won't change.")
    return 0.0


def _count_data(state: RunState, fed: Fed) -> None:
    for event in describe_events({name: count for name, count in fed.counts.items() if not state.counts[name]}):
        log.info(f"Data, so far: {event}.")  # each kind when it first occurs, and all again at the end
    state.epoch_progress += fed.totals["ticks"]
    state.counts += fed.counts


def _check_skipped(state: RunState, is_last: bool) -> None:
    if state.skipped:
        log.warning(f"Step {state.step} was skipped: its gradient is not finite.")
    if state.skipped >= MAX_SKIPPED_STEPS or (is_last and state.skipped == state.step):
        raise UserError(
            f"The gradient was not finite in {state.skipped} step(s) in a row, up to step {state.step}. "
            "Lower train.optimizer.lr or add a warm-up, and resume from an earlier checkpoint."
        )


def _nothing_to_learn(state: RunState) -> UserError:
    return UserError(
        f"The data gives nothing to learn ({'; '.join(describe_events(state.counts))}). See what is read with "
        "`isotrain inspect`, and check data.max_seq_len."
    )


def _report_end(run: Run, first_step: int, stop: str | None) -> None:
    step, events = run.state.step, describe_events(run.state.counts)
    if not step:
        raise _nothing_to_learn(run.state)
    if run.is_explicit and step == first_step:
        raise UserError(
            f"The checkpoint, at step {step}, leaves nothing to train. Raise train.max_steps or "
            "train.num_train_epochs: both count from the start of the first run."
        )
    config = run.config.train
    if step == first_step > (config.max_steps or step):
        log.warning(f"The checkpoint is at step {step}, already past train.max_steps, so the run ends there.")
    for event in events:
        log.info(f"Data: {event}.")
    if stop:
        again = "it without train.checkpoint.overwrite" if run.options.overwrite else "the same command"
        advice = f"Run {again} to go on" if run.options.save_steps else "save_steps is 0, so nothing was saved"
        log.info(f"Stopped at step {step}, for {stop}. {advice}.")
