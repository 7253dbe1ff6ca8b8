"""Follows `model.model_config` beyond the config: into the model that is built, its stop ids, and a resumed run."""

import logging
from pathlib import Path

from transformers import AutoConfig

from isotrain.common.errors import Mistakes, brief
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig

log = logging.getLogger(__name__)

# These are the fields that setting a run up may change, each with the reason.
_SET_BY_THE_RUN = {
    "vocab_size": "the embedding needs a row for each of the tokenizer's tokens",
    "pad_token_id": "a reward model pads with a token of the tokenizer that never ends a text",
    "tie_word_embeddings": "the adapter holds the embedding and the output layer apart",
}


def check_overrides_kept(config: ModelConfig, built: HFConfig) -> None:
    """Refuses an override that the built model's config has lost. The tokens that a run adds may grow its embedding."""
    with Mistakes() as mistakes:
        for field, cause in _SET_BY_THE_RUN.items():
            asked = _text_override(config, field)
            found = getattr(built.get_text_config(), field, asked)
            if asked is None or asked == found:
                continue
            mistakes.require(
                field == "vocab_size" and isinstance(asked, int) and asked >= len(load_tokenizer(config)),
                f"model.model_config.{field} is {brief(asked)}, but the model gets {brief(found)}, since {cause}. "
                "Leave it out.",
            )


def overridden_stop_ids(config: ModelConfig) -> list[int]:
    """Returns the ids that the recipe gives as `eos_token_id`. The source's generation config would hide them."""
    ids = _text_override(config, "eos_token_id")
    if isinstance(ids, int):
        return [ids]
    if isinstance(ids, list):
        return ids
    return []


def warn_of_other_rope(config: ModelConfig, hf_config: HFConfig, assets: Path) -> None:
    """Earlier releases lost a model's theta when its scaling was overridden, so the same recipe gave another rope."""
    if not any("rope" in name for name in config.model_config) or config.trust_remote_code:
        return
    trained = getattr(AutoConfig.from_pretrained(assets).get_text_config(), "rope_parameters", None)
    current = getattr(hf_config.get_text_config(), "rope_parameters", None)
    if trained != current:
        log.warning(
            f"The checkpoint was trained with the rope {trained}, and this run goes on with {current}. To keep the "
            "first, set its fields in model.model_config.rope_parameters, and name the checkpoint in "
            "train.checkpoint.load_path."
        )


def _text_override(config: ModelConfig, field: str) -> object:
    overrides = config.model_config
    return overrides.get(field, overrides.get(f"text_config.{field}"))
