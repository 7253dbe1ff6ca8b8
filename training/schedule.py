"""How far a run has come, when it ends, and the learning rate on the way."""

import logging
import math

from isotrain.checkpoint.edges.state import Position, RunState
from isotrain.configs.schema import Config, OptimizerConfig, TrainConfig
from isotrain.data.order import ONE_EPOCH
from isotrain.training.loader import StepBatch

log = logging.getLogger(__name__)

_LARGE_STEP = 0.08  # of a run's tokens: a tenth, less a margin, since a step's share is an estimate
_BEGINNING = Position()


def progress_of(state: RunState, config: TrainConfig, start: Position = _BEGINNING) -> float:
    """Returns the share that is done of the run from `start` on, by whichever limit is nearest.

    Packing leaves the number of steps unknown, so schedules use this.
    """
    limits = (config.max_steps, (config.epochs or 0) * ONE_EPOCH, config.max_tokens)
    progress = 0.0
    for now, first, limit in zip(state.position, start, limits, strict=True):
        if limit:
            progress = max(progress, (now - first) / max(limit - first, 1))
    return progress


def is_over(state: RunState, config: Config) -> bool:
    """Tells whether the run has reached a limit of its recipe."""
    train = config.train
    if train.only_evaluates or state.has_run_out_of(train.early_stopping_patience):
        return True
    if state.step >= (train.max_steps or math.inf) or state.total_tokens >= (train.max_tokens or math.inf):
        return True
    # Whole epochs of one source end when the data does, which leaves no row out, unless they began within a pass.
    has_stages = any(source.stages for source in state.decisions.sources[:1])
    if not train.epochs or (train.epochs % 1 == 0 and len(config.data.weights) < 2 and not has_stages):
        return False
    return state.epoch_progress / (train.epochs * ONE_EPOCH) >= 1 - 1e-10  # epoch progress is rounded down


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def next_learning_rate(state: RunState, config: TrainConfig, step: StepBatch) -> float:
    """Returns the rate for the step that follows `state`. A warm-up starts at zero, unless that wastes the run."""
    optimizer = config.optimizer
    lr = scheduled_rate(state, config)
    warms_up = optimizer.lr and (optimizer.lr_warmup_steps or optimizer.lr_warmup_ratio)
    if lr > 0 or not warms_up or progress_of(state, config, state.schedule_start) > 0:
        return lr

    if step.is_last:
        log.warning("All the data fits one step, which gets no warm-up.")
        return optimizer.lr
    share = _share_of_epochs(state, config, step.epoch_share)
    if share > _LARGE_STEP and not config.max_steps:  # it gets the rate that the warm-up reaches by its end
        if optimizer.lr_warmup_steps:
            return optimizer.lr / optimizer.lr_warmup_steps
        return optimizer.lr * min(1.0, share / optimizer.lr_warmup_ratio)
    spends_the_budget = state.total_tokens + step.totals["tokens"] >= (config.max_tokens or math.inf)
    if spends_the_budget or config.max_steps == state.step + 1:
        log.warning("The only step is the warm-up's first, with a learning rate of 0, so the model won't change.")
    return lr


def scheduled_rate(state: RunState, config: TrainConfig) -> float:
    start = state.schedule_start
    return learning_rate(config.optimizer, state.step - start.step, progress_of(state, config, start))


def learning_rate(config: OptimizerConfig, step: int, progress: float) -> float:
    """Returns the schedule's value after `step` steps, when `progress` of the run is done. Warm-up starts at zero."""
    if step < config.lr_warmup_steps:
        return config.lr * step / config.lr_warmup_steps
    if progress < config.lr_warmup_ratio:
        return config.lr * progress / config.lr_warmup_ratio

    warmup_end = config.lr_warmup_ratio
    if config.lr_warmup_steps:
        warmup_end = progress * config.lr_warmup_steps / step  # at the pace so far
    decayed = 1.0
    if warmup_end < 1:
        decayed = min(1.0, (progress - warmup_end) / (1 - warmup_end))

    if ":" in config.lr_decay_style:
        from isotrain.training.options.optimizers import factor_at

        return config.lr * factor_at(config.lr_decay_style, max(0.0, decayed))  # it may round below 0
    height = 1.0
    if config.lr_decay_style == "linear":
        height = 1 - decayed
    elif config.lr_decay_style == "cosine":
        height = (1 + math.cos(math.pi * decayed)) / 2
    elif config.lr_decay_style == "wsd" and config.lr_decay_ratio:
        height = min(1.0, (1 - decayed) / config.lr_decay_ratio)
    return config.lr_min + (config.lr - config.lr_min) * height


def _share_of_epochs(state: RunState, config: TrainConfig, epoch_share: float) -> float:
    """Returns a step's share of the tokens in the epochs that the schedule spans. Without epochs, it is 0."""
    if not config.epochs:
        return 0.0
    span = config.epochs * ONE_EPOCH - state.schedule_start.epoch_progress
    return min(1.0, epoch_share * ONE_EPOCH / max(span, 1))
