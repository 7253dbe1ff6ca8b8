"""How far a run has come, when it ends, and the learning rate on the way."""

import logging
import math

from isotrain.checkpoint.format import RunState
from isotrain.configs.schema import Config, OptimizerConfig, TrainConfig
from isotrain.data.reader import ONE_EPOCH

log = logging.getLogger(__name__)

_WSD_DECAY_SHARE = 0.2


def progress_of(state: RunState, config: TrainConfig) -> float:
    """Returns the share of the run that is done. Packing leaves the number of steps unknown, so schedules use this."""
    progress = 0.0
    if config.max_steps:
        progress = state.step / config.max_steps
    if config.epochs:
        progress = max(progress, state.epoch_progress / (config.epochs * ONE_EPOCH))
    return progress


def is_over(state: RunState, config: Config) -> bool:
    """Tells whether the run has reached a limit of its recipe."""
    train = config.train
    # Whole epochs of one source end when the data does, which leaves no row out.
    if train.epochs and train.epochs % 1 == 0 and len(config.data.weights) < 2:
        return state.step >= (train.max_steps or math.inf)
    return progress_of(state, train) >= 1 - 1e-10  # epoch progress is rounded down


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def next_learning_rate(state: RunState, config: TrainConfig, is_last_of_data: bool) -> float:
    """Returns the rate for the step that follows `state`."""
    lr = learning_rate(config.optimizer, state.step, progress_of(state, config))
    # A warm-up starts at zero, so a run of one step would learn nothing.
    is_start_of_warmup = state.step == 0 and lr == 0 and config.optimizer.lr > 0
    if is_start_of_warmup and is_last_of_data:
        log.warning("All the data fits one step, which gets no warm-up. Lower train.global_batch_size for more steps.")
        return config.optimizer.lr
    if is_start_of_warmup and config.max_steps == 1:
        log.warning("The only step is the warm-up's first, with a learning rate of 0, so the model won't change.")
    return lr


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
    height = {
        "constant": 1.0,
        "linear": 1 - decayed,
        "cosine": (1 + math.cos(math.pi * decayed)) / 2,
        "wsd": min(1.0, (1 - decayed) / _WSD_DECAY_SHARE),
    }[config.lr_decay_style]
    return config.lr_min + (config.lr - config.lr_min) * height
