"""Runs a trained reward model as one of the rewards."""

import functools
import itertools
import logging
import math
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import model_folder
from isotrain.data.rows.messages import Message, structured
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import HFConfig, load_hf_config
from isotrain.modeling.weights import weight_files
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)

_BATCH_TOKENS = 8192  # in a forward pass, with padding, unless one text is longer

Ids = tuple[int, ...]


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
