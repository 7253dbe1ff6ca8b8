"""Rewards: built-in, users' functions with TRL's signature, and reward models. All are called in the same way."""

import copy
import functools
import inspect
import logging
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import transformers

from isotrain.configs.errors import UserError, brief, reason, suggestion
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig, RLConfig
from isotrain.data.rows.prompts import Prompt
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.weights import weight_files
from isotrain.parallel.numerics import compute_dtype
from isotrain.parallel.world import upload
from isotrain.training.rl import built_in
from isotrain.training.rl.functions import Function, describe, load_function, names_a_function, schedule
from isotrain.training.rl.rollout import Rollout

log = logging.getLogger(__name__)

Floats = npt.NDArray[np.float64]


@dataclass
class Scores:
    """Of N completions. NaN stands for no score."""

    each: dict[str, Floats]  # [N] by reward
    total: Floats  # [N]
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from log_metric
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from log_extra


class Rewards:
    def __init__(self, config: RLConfig, columns: Sequence[str], device: torch.device) -> None:
        """`columns` are always passed, with None for rows that lack them, whichever rows this rank has."""
        self.entries, self.columns = config.rl.rewards, [name for name in columns if name != "prompt"]
        self.weights = np.array(config.rl.reward_weights or [1.0] * len(self.entries))
        self.functions = [_load(entry, config, device) for entry in self.entries]
        names = [x.rpartition(":")[2] if names_a_function(x) else os.path.basename(x.rstrip("/")) for x in self.entries]
        self.names = [name if names.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(names, 1)]

    def __call__(self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout], trainer_state: Any) -> Scores:
        """`prompts` has one entry for each rollout."""
        metrics, extras = defaultdict(list), {}
        names = dict.fromkeys([*self.columns, *(name for prompt in prompts for name in prompt.columns)])
        arguments: dict[str, list[Any]] = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        arguments |= {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                rollout.messages[0]["content"] if isinstance(prompt.content, str) else rollout.messages
                for prompt, rollout in zip(prompts, rollouts, strict=True)
            ],
            "completion_ids": [rollout.ids for rollout in rollouts],
        }
        helpers = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras.update({str(column): list(values)}),
        }
        table = np.zeros((len(self.functions), len(rollouts)))
        for number, (entry, function) in enumerate(zip(self.entries, self.functions, strict=True)) if rollouts else ():
            # Each gets its own copy, and each completion its own prompt, so that a function may change them.
            given = {name: [copy.deepcopy(value) for value in values] for name, values in arguments.items()}
            table[number] = _checked(entry, _call(entry, function, given | helpers), len(rollouts))
        total = np.where(np.isnan(table).all(0), np.nan, self.weights @ np.nan_to_num(table))
        return Scores(dict(zip(self.names, table, strict=True)), total, dict(metrics), extras)


def _load(entry: str, config: RLConfig, device: torch.device) -> Function:
    known: dict[str, Function] = {
        "numeric_answer": built_in.numeric_answer,
        "exact_match": built_in.exact_match,
        "format": functools.partial(built_in.matches_format, config.rl.format_pattern or ""),
    }
    if entry in known:
        return known[entry]
    if names_a_function(entry):
        return load_function("rl.rewards", entry)
    if "/" in entry or os.path.isdir(entry):
        source = ModelConfig(model_path=entry, trust_remote_code=config.model.trust_remote_code)
        return RewardModel(source, device, compute_dtype(config.train.precision, device))
    raise UserError(
        f"rl.rewards: {brief(entry)} is unknown. Name {', '.join(known)}, file.py:function, or a reward model's "
        f"folder.{suggestion(entry, known)}"
    )


def _call(entry: str, function: Function, arguments: dict[str, Any]) -> Any:
    signature = inspect.signature(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        taken = {name: value for name, value in arguments.items() if name in signature.parameters}
    else:
        taken = arguments
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise UserError(f"The reward {entry} can't be called: {error}. It can take: {', '.join(arguments)}.") from None
    try:
        result = function(**taken)
        return schedule(result).result() if inspect.isawaitable(result) else result
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        is_chat = isinstance(error, TypeError | AttributeError) and not isinstance(arguments["completions"][0], str)
        hint = " For chats, each completion is a list of messages." if is_chat else ""
        raise UserError(f"The reward {entry} raised {describe(error)}.{hint}") from None


def _checked(entry: str, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if value is None else float(value + 0) for value in result]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        values = []
    if len(values) != count or any(map(math.isinf, values)) or isinstance(result, dict):
        found = f"{len(values)} values" if 0 < len(values) != count else brief(result)
        raise UserError(
            f"The reward {entry} returned {found} for {count} completions. Return a list with a finite number or "
            "None for each."
        )
    return values


class RewardModel:
    """Stock transformers, whole on each rank, with the model's own tokenizer and template."""

    def __init__(self, source: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        hf_config, self.path = load_hf_config(source, key="rl.rewards"), source.source
        if hf_config.num_labels != 1:
            raise UserError(
                f"rl.rewards: {self.path} is not a reward model with one score. Train one with train_reward.py."
            )
        weight_files(self.path)
        self.tokenizer = load_tokenizer(source)
        transformers.logging.disable_progress_bar()
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            locate(self.path), dtype=dtype, trust_remote_code=source.trust_remote_code, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise UserError(f"rl.rewards: {self.path} has no weights for {min(missing)}. Name a whole reward model.")
        self.model, self.warn = model.to(device).eval(), functools.cache(log.warning)  # each message once
        text = hf_config.get_text_config()
        is_rotary = getattr(text, "rope_parameters", None)
        positions = getattr(text, "max_position_embeddings", math.inf)
        self.limit = math.inf if is_rotary else min(positions, self.tokenizer.model_max_length)

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float | None]:
        """One text at a time: with no padding, a score can't depend on its neighbours or on the layout."""
        return [self._score(self._encode(x + y)) for x, y in zip(prompts, completions, strict=True)]

    @torch.no_grad()
    def _score(self, ids: list[int]) -> float | None:
        if len(ids) > self.limit:
            self.warn(f"{self.path} reads at most {self.limit} tokens, so longer texts get no score from it.")
            return None
        return float(self.model(upload(torch.tensor([ids]), self.model.device)).logits[0, 0])

    def _encode(self, text: Any) -> list[int]:
        tokenizer = self.tokenizer
        if not isinstance(text, str) and tokenizer.chat_template:
            try:
                return list(tokenizer.apply_chat_template(text)["input_ids"])
            except Exception as error:
                raise ValueError(f"its chat template fails ({reason(error)})") from None
        if not isinstance(text, str):
            self.warn(f"{self.path} has no chat template, so it scores the messages' text, joined by blank lines.")
            text = "\n\n".join(message["content"] for message in text)
        ids: list[int] = tokenizer.encode(text)
        # Reward models learn to score plain text at its EOS.
        return ids if tokenizer.eos_token_id in (None, *ids[-1:]) else [*ids, tokenizer.eos_token_id]
