"""Scores completions. Built-in rewards, users' functions and reward models are all called with TRL's signature."""

import copy
import functools
import inspect
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from isotrain.configs.errors import UserError, brief, suggestion
from isotrain.configs.schema import ModelConfig, RLConfig
from isotrain.configs.user_code import Function, describe, load_function, names_a_function, split_entry
from isotrain.data.rows.prompts import Prompt
from isotrain.parallel.numerics import compute_dtype
from isotrain.training.rl import built_in
from isotrain.training.rl.environments import load_environment, rewards_of
from isotrain.training.rl.functions import schedule, taken_by
from isotrain.training.rl.math_answer import MathAnswer
from isotrain.training.rl.reward_model import RewardModel
from isotrain.training.rl.rollout import Rollout

Floats = npt.NDArray[np.float64]


@dataclass
class Scores:
    """Holds the scores of N completions. NaN stands for no score."""

    each: dict[str, Floats]  # [N] by the reward's name
    total: Floats  # [N] the weighted sum
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from log_metric
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra


class Rewards:
    """Loads the rewards that `rl.rewards` lists, and an environment's own, and scores rollouts with them."""

    def __init__(self, config: RLConfig, columns: Sequence[str], device: torch.device) -> None:
        """`columns` are always passed to the rewards, with None for rows that lack them, whichever rows a rank has."""
        self.entries = list(config.rl.rewards)
        self.columns = [name for name in columns if name != "prompt"]
        weights = list(config.rl.reward_weights or [1.0] * len(self.entries))
        self.functions = [_load_reward(entry, config, device) for entry in self.entries]
        self.has_environment = bool(config.rl.environment)
        if config.rl.environment and load_environment(config.rl.environment).has_reward:
            self.entries.append(config.rl.environment)
            weights.append(1.0)
        if not self.entries and not config.rl.teacher_path:
            raise UserError(f"{config.rl.environment} has no get_reward method. Give it one, or set rl.rewards.")
        self.weights = np.array(weights)
        self.names = _metric_names(self.entries)

    def __call__(self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout], trainer_state: Any) -> Scores:
        """Scores the rollouts with every reward. `prompts` has one entry for each rollout."""
        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = {}

        def log_metric(name: Any, value: Any) -> None:
            metrics[str(name)].append(float(value))

        def log_extra(column: Any, values: Any) -> None:
            extras[str(column)] = list(values)

        columns = self._gather_columns(prompts, rollouts)
        helpers = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        if self.has_environment:
            helpers["environments"] = [rollout.environment.instance for rollout in rollouts]
        scores = np.zeros((len(self.entries), len(rollouts)))
        if rollouts:  # a rank may have none
            for index, entry in enumerate(self.entries):
                if index < len(self.functions):
                    result = _call_reward(entry, self.functions[index], _copy_columns(columns) | helpers)
                else:  # the environment's own comes last
                    result = rewards_of(entry, [rollout.environment for rollout in rollouts])
                scores[index] = _to_scores(entry, result, len(rollouts))

        total = self.weights @ np.nan_to_num(scores)
        has_no_score = np.isnan(scores).all(axis=0)
        total[has_no_score] = np.nan
        each = dict(zip(self.names, scores, strict=True))
        return Scores(each, total, dict(metrics), extras)

    def _gather_columns(self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
        """Returns the arguments of a reward that have one value for each rollout."""
        names = dict.fromkeys(self.columns)
        for prompt in prompts:
            names.update(dict.fromkeys(prompt.columns))
        columns: dict[str, list[Any]] = {}
        for name in names:
            columns[name] = [prompt.columns.get(name) for prompt in prompts]

        completions = []
        for prompt, rollout in zip(prompts, rollouts, strict=True):
            if isinstance(prompt.content, str):
                completions.append(rollout.messages[0]["content"])
            else:
                completions.append(rollout.messages)
        columns["prompts"] = [prompt.content for prompt in prompts]
        columns["completions"] = completions
        columns["completion_ids"] = [rollout.ids for rollout in rollouts]
        return columns


def _metric_names(entries: Sequence[str]) -> list[str]:
    """Names each reward after its function or folder. Rewards that would share a name get their position added."""
    short_names = []
    for entry in entries:
        if names_a_function(entry):
            short_names.append(split_entry(entry)[1])
        else:
            short_names.append(os.path.basename(entry.rstrip("/")))
    names = []
    for position, name in enumerate(short_names, 1):
        if short_names.count(name) > 1:
            name = f"{name}_{position}"
        names.append(name)
    return names


def _copy_columns(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Copies each value apart, so that a reward may change one: the rollouts of a group share their prompt."""
    copies = {}
    for name, values in columns.items():
        copies[name] = [copy.deepcopy(value) for value in values]
    return copies


def _load_reward(entry: str, config: RLConfig, device: torch.device) -> Function:
    known: dict[str, Function] = {
        "numeric_answer": built_in.numeric_answer,
        "exact_match": built_in.exact_match,
        "format": functools.partial(built_in.matches_format, config.rl.format_pattern or ""),
    }
    if entry in known:
        return known[entry]
    if entry == "math_answer":
        return MathAnswer()
    if names_a_function(entry):
        function = load_function("rl.rewards", entry)
        if inspect.isclass(function):
            raise UserError(f"rl.rewards: {entry} is a class. Name an object of it, or name it in rl.environment.")
        return function
    if "/" in entry or os.path.isdir(entry):
        model_config = ModelConfig(model_path=entry, trust_remote_code=config.model.trust_remote_code)
        dtype = compute_dtype(config.train.precision, device)
        return RewardModel(model_config, device, dtype, config.data.chat_template_kwargs)
    names = [*known, "math_answer"]
    raise UserError(
        f"rl.rewards: {brief(entry)} is unknown. Name {', '.join(names)}, file.py:function, module:function, or a "
        f"reward model's folder.{suggestion(entry, names)}"
    )


def _call_reward(entry: str, function: Function, arguments: dict[str, Any]) -> Any:
    """Calls a reward with those of the arguments that it takes, and turns its failure into a `UserError`."""
    try:
        taken = taken_by(function, arguments)
    except TypeError as error:
        raise UserError(f"The reward {entry} can't be called: {error}. It can take: {', '.join(arguments)}.") from None

    try:
        result = function(**taken)
        if inspect.isawaitable(result):
            result = schedule(result).result()
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        message = f"The reward {entry} raised {describe(error)}."
        if isinstance(error, TypeError | AttributeError) and not isinstance(arguments["completions"][0], str):
            message += " For chats, each completion is a list of messages."
        raise UserError(message) from None
    return result


def _to_scores(entry: str, result: Any, count: int) -> list[float]:
    """Checks that a reward returned a finite number or None for each of `count` completions."""
    try:
        scores = [_to_score(value) for value in result]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        scores = []
    if scores and len(scores) != count:
        returned = f"{len(scores)} values"
    elif len(scores) != count or any(map(math.isinf, scores)) or isinstance(result, dict):
        returned = brief(result)
    else:
        return scores
    raise UserError(
        f"The reward {entry} returned {returned} for {count} completions. Return a list with a finite number or "
        "None for each."
    )


def _to_score(value: Any) -> float:
    if value is None:
        return math.nan
    return float(value + 0)  # the addition refuses text such as "1", which `float` would accept
