"""Scores completions with built-in rewards, users' functions, an environment's own reward and reward models."""

import copy
import functools
import itertools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrain.common.errors import UserError, brief, suggestion
from isotrain.common.hub_models import model_folder
from isotrain.common.options.named_code import Function, names_a_function, split_entry
from isotrain.configs.options.tasks import RLConfig
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.weights import weight_files
from isotrain.parallel.edges.process import compute_dtype
from isotrain.parallel.world import upload
from isotrain.training.metrics import Metric
from isotrain.training.rl.built_in import BUILT_IN, built_in_reward
from isotrain.training.rl.rollout import Rollout
from isotrain.training.rl.tools import call_all, load_callable, load_environment, naming_errors, taken_by

log = logging.getLogger(__name__)

_BATCH_TOKENS = 8192  # in a forward pass, with padding, unless one text is longer

Reward = Callable[[Sequence[Rollout]], Any]  # which should return a number or None for each
Ids = tuple[int, ...]


class Rewards:
    """Loads the rewards that `rl.rewards` lists, and an environment's own, and scores rollouts with them."""

    def __init__(self, config: RLConfig, columns: Sequence[str], device: torch.device) -> None:
        """`columns` are always passed to the rewards, with None for rows that lack them, whichever rows a rank has."""
        options = config.rl
        self.columns = [name for name in columns if name != "prompt"]
        self.helpers: dict[str, Any] = {}  # TRL's other keywords, for the rollouts that are being scored
        self.entries = list(options.rewards)
        self.rewards = [self._load(entry, config, device) for entry in self.entries]
        self.weights = list(options.reward_weights or [1.0] * len(self.entries))
        if options.environment and load_environment(options.environment).has_reward:
            self.entries.append(options.environment)
            self.rewards.append(_environments_reward)
            self.weights.append(1.0)
        if not self.entries and not options.teacher_path:
            raise UserError(f"{options.environment} has no get_reward method. Give it one, or set rl.rewards.")
        self.names = _metric_names(self.entries)

    def _load(self, entry: str, config: RLConfig, device: torch.device) -> Reward:
        if entry in BUILT_IN:
            score = built_in_reward(entry, config.rl.format_pattern or "")
            return lambda rollouts: [score(rollout.completion, rollout.row.columns) for rollout in rollouts]
        if names_a_function(entry):
            return partial(self._call_as_trl, entry, load_callable("rl.rewards", entry))
        if "/" in entry or os.path.isdir(entry):
            model_config = ModelConfig(model_path=entry, trust_remote_code=config.model.trust_remote_code)
            dtype = compute_dtype(config.train.precision, device)
            return RewardModel(model_config, device, dtype, config.data.chat_template_kwargs)
        raise UserError(
            f"rl.rewards: {brief(entry)} is unknown. Name {', '.join(BUILT_IN)}, file.py:function, module:function, "
            f"or a reward model's folder.{suggestion(entry, BUILT_IN)}"
        )

    def __call__(self, rollouts: Sequence[Rollout], trainer_state: Any) -> dict[str, Metric]:
        """Gives each rollout its reward and its notes, and returns the rewards' metrics."""
        logged: dict[str, list[float]] = defaultdict(list)
        notes: dict[str, Any] = {}  # columns of completions.jsonl

        def log_metric(name: Any, value: Any) -> None:
            logged[f"logged_{name}"].append(float(value))

        def log_extra(column: Any, values: Any) -> None:
            notes[str(column)] = list(values)

        self.helpers = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        scores = np.zeros((len(self.entries), len(rollouts)))
        if rollouts:  # a rank may have none
            for index, (entry, reward) in enumerate(zip(self.entries, self.rewards, strict=True)):
                with naming_errors(f"The reward {entry}"):
                    scores[index] = _to_scores(entry, reward(rollouts), len(rollouts))
        totals = np.array(self.weights) @ np.nan_to_num(scores)
        totals[np.isnan(scores).all(axis=0)] = np.nan

        metrics = {}
        if self.entries:  # a teacher needs no rewards
            for name, values in zip(["reward", *self.names], [totals, *scores], strict=True):
                metrics[name] = Metric(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))
                notes[name] = values
        for name, numbers in logged.items():
            metrics[name] = Metric(sum(numbers) / len(numbers) * len(rollouts), len(rollouts))
        for index, rollout in enumerate(rollouts):
            rollout.reward = float(totals[index])
            rollout.notes = {name: values[index] for name, values in notes.items() if len(values) == len(rollouts)}
        return metrics

    def _call_as_trl(self, entry: str, function: Function, rollouts: Sequence[Rollout]) -> Any:
        """Each value is copied apart, so that a function may change one: the rollouts of a group share their row."""
        names = dict.fromkeys(itertools.chain(self.columns, *(rollout.row.columns for rollout in rollouts)))
        columns = {name: [rollout.row.columns.get(name) for rollout in rollouts] for name in names}
        columns["prompts"] = [rollout.row.content for rollout in rollouts]
        columns["completions"] = [rollout.completion for rollout in rollouts]
        columns["completion_ids"] = [rollout.ids for rollout in rollouts]
        arguments = {name: list(map(copy.deepcopy, values)) for name, values in columns.items()} | self.helpers
        if rollouts[0].environment:
            arguments["environments"] = [rollout.environment.instance for rollout in rollouts]
        (future,) = call_all([partial(function, **taken_by(function, arguments, f"The reward {entry}"))])
        return future.result()


def _environments_reward(rollouts: Sequence[Rollout]) -> list[Any]:
    futures = call_all([rollout.environment.method("get_reward") for rollout in rollouts])
    return [future.result() for future in futures]


def _metric_names(entries: Sequence[str]) -> list[str]:
    """Names each reward after its function or folder. Rewards that would share a name get their position added."""
    names = [split_entry(each)[1] if names_a_function(each) else os.path.basename(each.rstrip("/")) for each in entries]
    return [f"reward_{name}_{at}" if names.count(name) > 1 else f"reward_{name}" for at, name in enumerate(names, 1)]


def _to_scores(entry: str, result: Any, count: int) -> list[float]:
    """Checks that a reward returned a finite number or None for each of `count` completions. None becomes NaN."""
    try:
        scores = [math.nan if value is None else float(value + 0) for value in result]  # `float` alone would take "1"
    except (TypeError, ValueError, RuntimeError, OverflowError):
        scores = []
    if len(scores) != count or any(map(math.isinf, scores)) or isinstance(result, dict):
        returned = f"{len(scores)} values" if len(scores) not in (0, count) else brief(result)
        raise UserError(
            f"The reward {entry} returned {returned} for {count} completions. Return a list with a finite number or "
            "None for each."
        )
    return scores


class RewardModel:
    """Scores texts with a stock transformers model, unsharded on each rank, and with its own tokenizer and template."""

    def __init__(
        self, config: ModelConfig, device: torch.device, dtype: torch.dtype, template_kwargs: dict[str, Any]
    ) -> None:
        self.path, self.template_kwargs = config.source, template_kwargs
        if load_hf_config(config, key="rl.rewards").num_labels != 1:
            raise UserError(f"rl.rewards: {self.path} is not a reward model with one score, as train_reward.py makes.")
        weight_files(self.path)  # raises a clear error if there are none
        self.tokenizer = load_tokenizer(config)
        transformers.logging.disable_progress_bar()
        model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            model_folder(self.path), dtype=dtype, trust_remote_code=config.trust_remote_code, output_loading_info=True
        )
        if missing := loading_info["missing_keys"]:
            raise UserError(f"rl.rewards: {self.path} has no weights for {min(missing)}. Name a whole reward model.")
        self.model = model.to(device).eval()
        self.text_config = model.config.get_text_config()
        self.text_config.use_cache = False
        self.padding_id: int | None = getattr(self.text_config, "pad_token_id", None)
        self.warn_once = functools.cache(log.warning)

        self.max_tokens = math.inf
        if not getattr(self.text_config, "rope_parameters", None):  # rotary positions have no table to run out of
            positions = getattr(self.text_config, "max_position_embeddings", math.inf)
            self.max_tokens = min(positions, self.tokenizer.model_max_length)
        self.batch_tokens = _BATCH_TOKENS
        if not self._ignores_padding():
            log.warning(f"Padding changes the scores of {self.path}, so it scores one text at a time, which is slower.")
            self.batch_tokens = 1

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        """Scores the texts in batches of similar length. Equal texts are scored once, so they get equal scores."""
        texts = [tuple(self._encode(rollout)) for rollout in rollouts]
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

    def _encode(self, rollout: Rollout) -> list[int]:
        """Plain text ends with one EOS, since that is where reward models learn to score it."""
        prompt = rollout.row.content
        if isinstance(prompt, str):
            text = f"{prompt}{rollout.completion}"
        elif self.tokenizer.chat_template:
            kwargs = self.template_kwargs | rollout.row.template_kwargs
            return list(self.tokenizer.apply_chat_template(prompt + rollout.messages, **kwargs)["input_ids"])
        else:
            self.warn_once(f"{self.path} has no chat template, so it scores the messages' text, joined by blank lines.")
            text = "\n\n".join(message["content"] for message in prompt + rollout.messages)
        ids, eos = list(self.tokenizer.encode(text)), self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _ignores_padding(self) -> bool:
        """Scores two random texts together and apart, since some models read padding whatever the mask says."""
        ids = np.random.default_rng(0).integers(len(self.tokenizer), size=int(min(self.max_tokens, 12)))
        texts = [tuple(ids.tolist()), tuple(ids[: len(ids) // 2].tolist())]
        apart = torch.cat([self._score([text]) for text in texts])
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 5e-2
        return bool((self._score(texts) - apart).abs().max() <= tolerance * apart.abs().max())

    @torch.no_grad()
    def _score(self, texts: list[Ids]) -> Tensor:
        """Pads on the right. transformers scores the last token that isn't padding, so there must be a padding id."""
        padding = self.padding_id
        if padding is None:
            last_ids = {ids[-1] for ids in texts}
            padding = self.text_config.pad_token_id = next(each for each in itertools.count() if each not in last_ids)
        input_ids = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=padding)
        mask = torch.arange(input_ids.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
        output = self.model(upload(input_ids, self.model.device), attention_mask=upload(mask.long(), self.model.device))
        scores: Tensor = output.logits[:, 0].float()
        return scores
