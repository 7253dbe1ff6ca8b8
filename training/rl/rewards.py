"""Scores completions. Built-in rewards, users' functions and reward models are all called with TRL's signature."""

import copy
import functools
import inspect
import itertools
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
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrain.common.errors import UserError, brief, reason, suggestion
from isotrain.common.hub_models import model_folder
from isotrain.common.options.named_code import Function, describe, load_function, names_a_function, split_entry
from isotrain.configs.options.tasks import RLConfig
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.formats import structured
from isotrain.data.rows.messages import Message
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig, load_hf_config
from isotrain.modeling.edges.weights import weight_files
from isotrain.parallel.edges.numerics import compute_dtype
from isotrain.parallel.world import upload
from isotrain.training.rl import built_in
from isotrain.training.rl.environments import load_environment, rewards_of
from isotrain.training.rl.functions import schedule, taken_by
from isotrain.training.rl.prompts import Prompt
from isotrain.training.rl.rollout import Rollout

log = logging.getLogger(__name__)

Floats = npt.NDArray[np.float64]

_BATCH_TOKENS = 8192  # in a forward pass, with padding, unless one text is longer

Ids = tuple[int, ...]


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

        helpers = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        if self.has_environment:
            helpers["environments"] = [rollout.environment.instance for rollout in rollouts]
        scores = np.zeros((len(self.entries), len(rollouts)))
        if rollouts:  # a rank may have none
            for index, entry in enumerate(self.entries):
                if index < len(self.functions):
                    result = _call_reward(entry, self.functions[index], self._arguments(prompts, rollouts) | helpers)
                else:  # the environment's own comes last
                    result = rewards_of(entry, [rollout.environment for rollout in rollouts])
                scores[index] = _to_scores(entry, result, len(rollouts))

        total = self.weights @ np.nan_to_num(scores)
        has_no_score = np.isnan(scores).all(axis=0)
        total[has_no_score] = np.nan
        each = dict(zip(self.names, scores, strict=True))
        return Scores(each, total, dict(metrics), extras)

    def _arguments(self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
        """Returns the arguments of a reward that have one value for each rollout.

        Each value is copied apart, so that a reward may change one: the rollouts of a group share their prompt.
        """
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
        return {name: list(map(copy.deepcopy, values)) for name, values in columns.items()}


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


def _load_reward(entry: str, config: RLConfig, device: torch.device) -> Function:
    known: dict[str, Function] = {
        "numeric_answer": built_in.numeric_answer,
        "exact_match": built_in.exact_match,
        "format": functools.partial(built_in.matches_format, config.rl.format_pattern or ""),
    }
    if entry in known:
        return known[entry]
    if entry == "math_answer":
        return built_in.MathAnswer()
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


class RewardModel:
    """Scores texts with a stock transformers model, unsharded on each rank, and with its own tokenizer and template."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.template_kwargs = template_kwargs or {}
        hf_config = load_hf_config(config, key="rl.rewards")
        self.path = config.source
        if hf_config.num_labels != 1:
            raise UserError(
                f"rl.rewards: {self.path} is not a reward model with one score. Train one with train_reward.py."
            )
        weight_files(self.path)  # raises a clear error if there are none
        self.tokenizer = load_tokenizer(config)

        transformers.logging.disable_progress_bar()
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            model_folder(self.path), dtype=dtype, trust_remote_code=config.trust_remote_code, output_loading_info=True
        )
        missing = loading_info["missing_keys"]
        if missing:
            raise UserError(f"rl.rewards: {self.path} has no weights for {min(missing)}. Name a whole reward model.")
        self.model = model.to(device).eval()
        self.max_tokens = self._find_max_tokens(hf_config)
        self.warn_once = functools.cache(log.warning)
        self.model.config.get_text_config().use_cache = False
        self.padding_id: int | None = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        self.batch_tokens = _BATCH_TOKENS
        if not self._ignores_padding():
            log.warning(f"Padding changes the scores of {self.path}, so it scores one text at a time, which is slower.")
            self.batch_tokens = 1

    def __call__(
        self, prompts: list[Any], completions: list[Any], chat_template_kwargs: list[Any] | None = None
    ) -> list[float | None]:
        """Scores the texts in batches of similar length. Equal texts are scored once, so they get equal scores."""
        texts = []
        row_kwargs = chat_template_kwargs or [None] * len(prompts)
        for prompt, completion, kwargs in zip(prompts, completions, row_kwargs, strict=True):
            if isinstance(prompt, str):
                ids = self._encode_text(prompt + completion)
            else:
                ids = self._encode_chat(prompt + completion, structured(kwargs, "chat_template_kwargs") or {})
            texts.append(tuple(ids))
        fitting = [ids for ids in dict.fromkeys(texts) if len(ids) <= self.max_tokens]
        if len(fitting) < len(set(texts)):
            self.warn_once(f"{self.path} reads at most {self.max_tokens} tokens, so longer texts get no score from it.")

        scores: dict[Ids, float] = {}
        longest_first = sorted(fitting, key=len, reverse=True)
        while longest_first:
            count = max(1, self.batch_tokens // len(longest_first[0]))
            batch, longest_first = longest_first[:count], longest_first[count:]
            scores.update(zip(batch, self._score(batch).tolist(), strict=True))
        return [scores.get(ids) for ids in texts]

    def _ignores_padding(self) -> bool:
        """Scores two random texts together and apart, since some models read padding whatever the mask says."""
        ids = np.random.default_rng(0).integers(len(self.tokenizer), size=int(min(self.max_tokens, 12)))
        texts = [tuple(ids.tolist()), tuple(ids[: len(ids) // 2].tolist())]
        apart = torch.cat([self._score([text]) for text in texts])
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 5e-2
        return bool((self._score(texts) - apart).abs().max() <= tolerance * apart.abs().max())

    def _find_max_tokens(self, hf_config: HFConfig) -> float:
        text_config = hf_config.get_text_config()
        if getattr(text_config, "rope_parameters", None):  # rotary positions have no table to run out of
            return math.inf
        positions = getattr(text_config, "max_position_embeddings", math.inf)
        max_tokens: float = min(positions, self.tokenizer.model_max_length)
        return max_tokens

    @torch.no_grad()
    def _score(self, texts: list[Ids]) -> Tensor:
        """Pads on the right. transformers scores the last token that isn't padding, so there must be a padding id."""
        padding = self.padding_id
        if padding is None:
            last_ids = {ids[-1] for ids in texts}
            padding = next(token for token in itertools.count() if token not in last_ids)
            self.model.config.get_text_config().pad_token_id = padding
        input_ids = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=padding)
        mask = torch.arange(input_ids.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
        device = self.model.device
        output = self.model(upload(input_ids, device), attention_mask=upload(mask.long(), device))
        scores: Tensor = output.logits[:, 0].float()
        return scores

    def _encode_chat(self, messages: list[Message], row_kwargs: dict[str, Any]) -> list[int]:
        if not self.tokenizer.chat_template:
            self.warn_once(f"{self.path} has no chat template, so it scores the messages' text, joined by blank lines.")
            return self._encode_text("\n\n".join(message["content"] for message in messages))
        try:
            return list(self.tokenizer.apply_chat_template(messages, **self.template_kwargs | row_kwargs)["input_ids"])
        except Exception as error:
            raise ValueError(f"its chat template fails ({reason(error)})") from None

    def _encode_text(self, text: str) -> list[int]:
        """Ends the tokens with one EOS, since that is where reward models learn to score plain text."""
        ids: list[int] = self.tokenizer.encode(text)
        eos = self.tokenizer.eos_token_id
        if eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        return ids
