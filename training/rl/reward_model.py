"""Runs a trained reward model as one of the rewards."""

import functools
import logging
import math
from typing import Any

import torch
import transformers

from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import model_folder
from isotrain.data.rows.messages import Message, structured
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import HFConfig, load_hf_config
from isotrain.modeling.weights import weight_files
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)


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

    def __call__(
        self, prompts: list[Any], completions: list[Any], chat_template_kwargs: list[Any] | None = None
    ) -> list[float | None]:
        """Scores one text at a time: with no padding, a score can't depend on its neighbours or on the layout."""
        scores = []
        row_kwargs = chat_template_kwargs or [None] * len(prompts)
        for prompt, completion, kwargs in zip(prompts, completions, row_kwargs, strict=True):
            if isinstance(prompt, str):
                ids = self._encode_text(prompt + completion)
            else:
                ids = self._encode_chat(prompt + completion, structured(kwargs, "chat_template_kwargs") or {})
            scores.append(self._score(ids))
        return scores

    def _find_max_tokens(self, hf_config: HFConfig) -> float:
        text_config = hf_config.get_text_config()
        if getattr(text_config, "rope_parameters", None):  # rotary positions have no table to run out of
            return math.inf
        positions = getattr(text_config, "max_position_embeddings", math.inf)
        max_tokens: float = min(positions, self.tokenizer.model_max_length)
        return max_tokens

    @torch.no_grad()
    def _score(self, ids: list[int]) -> float | None:
        if len(ids) > self.max_tokens:
            self.warn_once(f"{self.path} reads at most {self.max_tokens} tokens, so longer texts get no score from it.")
            return None
        input_ids = upload(torch.tensor([ids]), self.model.device)
        return float(self.model(input_ids).logits[0, 0])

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
