"""A transformers model's config: loading it, and reading its fields."""

import copy
import logging
import os
from contextlib import suppress
from typing import Any

import filelock
import numpy as np
from transformers import AutoConfig, PreTrainedConfig, dynamic_module_utils

from isotrain.common.errors import UserError, reason
from isotrain.common.hub_models import model_folder
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

# transformers' configs get most of their attributes at run time.
HFConfig = Any

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_LEAST_USED_SHARE = 0.9  # of an embedding's rows. Many models pad theirs by less


def load_hf_config(config: ModelConfig, key: str | None = None) -> HFConfig:
    """Loads the model's config, with the recipe's overrides. Errors name `key` as the place of the path."""
    if key is None:
        key = "model.model_path" if config.model_path else "model.config_path"
    path = model_folder(config.source, key)
    if not os.path.exists(path):
        raise UserError(f"{key}: there is no folder {path}. Name a model's folder, or a hub model as owner/name.")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "config.json")):
        raise UserError(
            f"{key}: {config.source} has no config.json. Name a model's folder, such as model/ in a run's. An adapter "
            "goes in model.lora.adapter_path, and a checkpoint in train.checkpoint.load_path."
        )
    try:
        stored, _ = PreTrainedConfig.get_config_dict(path)
        if config.trust_remote_code and stored.get("auto_map"):
            _cache_own_code(path, stored["auto_map"])
        hf_config = AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers and the hub raise a dozen kinds
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{config.source} needs its own Python code. If you trust it, set model.trust_remote_code."
            ) from None
        raise UserError(f"{key}: can't load {config.source}: {reason(error)}. Check its config.json.") from None
    if config.model_config:
        from isotrain.modeling.options.overrides import with_overrides

        hf_config = with_overrides(hf_config, stored, config.model_config)
    if any(getattr(hf_config, name, None) for name in ("quantization_config", "compression_config", "quantization")):
        raise UserError(f"{key}: {config.source} is quantised, and can't be trained. Name its bf16 version.")
    if not config.model_path:
        with suppress(UserError):  # whoever needs the tokenizer will say what is wrong
            _fit_to_tokenizer(hf_config, config, load_tokenizer(config))
    return hf_config


def _fit_to_tokenizer(hf_config: HFConfig, config: ModelConfig, tokenizer: Any) -> None:
    """A config for random weights may have been written for another tokenizer. What the recipe sets stays."""
    text = hf_config.get_text_config()
    fields: dict[str, int | None] = {}
    if len(tokenizer) < _LEAST_USED_SHARE * vocab_size(hf_config):
        fields["vocab_size"] = len(tokenizer)
    stated = {token for name in TOKEN_IDS for token in np.ravel(getattr(text, name, ())).tolist()} - {None}
    if config.tokenizer_path or not stated <= tokenizer.added_tokens_decoder.keys():
        fields |= {name: getattr(tokenizer, name) for name in TOKEN_IDS}
        if tokenizer.pad_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):  # padding's row never trains
            fields["pad_token_id"] = None
    for name, value in fields.items():
        for part in (text, hf_config):
            if hasattr(part, name) and name not in text_overrides(config):
                setattr(part, name, value)


def text_overrides(config: ModelConfig) -> dict[str, Any]:
    """Returns `model.model_config` with the text model's fields under their own names, however they were written."""
    nested = config.model_config.get("text_config")
    fields = {name.removeprefix("text_config."): value for name, value in config.model_config.items()}
    return (nested if isinstance(nested, dict) else {}) | fields


def _cache_own_code(path: str, auto_map: dict[str, Any]) -> None:
    """Has transformers copy a model's own code into its module cache, one process at a time.

    It writes those copies in place, so one rank could import a file that another has just emptied. It leaves a
    complete copy alone, so later loads need no lock.
    """
    lock_path = os.path.join(dynamic_module_utils.HF_MODULES_CACHE, ".isotrain.lock")
    lock = filelock.FileLock(lock_path, fallback_to_soft=False)  # a killed job would leave a soft lock behind
    with suppress(OSError):  # the cache is read-only, or its file system can't lock
        lock.acquire()
    try:
        for auto_class in ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification"):
            if auto_class in auto_map:
                with suppress(Exception):  # a class that fails to load is reported when it is needed
                    dynamic_module_utils.get_class_from_dynamic_module(auto_map[auto_class], path)
    finally:
        lock.release()


def vocab_size(hf_config: HFConfig) -> int:
    return int(getattr(hf_config.get_text_config(), "vocab_size", 0))


def with_vocabulary(hf_config: HFConfig, tokens: int) -> HFConfig:
    """Returns a config with room for `tokens`. The embedding never shrinks: many models pad theirs."""
    if tokens <= vocab_size(hf_config):
        return hf_config
    hf_config = copy.deepcopy(hf_config)
    text = hf_config.get_text_config()
    if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:  # Gemma 4 has a second embedding
        text.vocab_size_per_layer_input = tokens
    text.vocab_size = tokens
    return hf_config


def is_classifier(hf_config: HFConfig) -> bool:
    """Says whether the stored model has a head that scores sequences, as a reward model does."""
    return any(name.endswith("ForSequenceClassification") for name in hf_config.architectures or ())


def is_multimodal(hf_config: HFConfig) -> bool:
    return hf_config.get_text_config() is not hf_config


def layer_values(hf_config: HFConfig, name: str) -> list[Any]:
    """Returns a field's value for each layer, or just once if all layers have the same config."""
    text = hf_config.get_text_config()
    if getattr(text, "is_heterogeneous", False):  # such a config raises when asked for a field that differs by layer
        return [getattr(layer, name, None) for layer in text.per_layer_config]
    return [getattr(text, name, None)]


def check_length(hf_config: HFConfig, max_seq_len: int) -> None:
    """Refuses more positions than the model has learned embeddings for. With rotary ones, it only warns."""
    text = hf_config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    if limit and 0 < limit < max_seq_len:
        message = f"data.max_seq_len is {max_seq_len}, but the model was made for {limit} positions"
        if not getattr(text, "rope_parameters", None):
            raise UserError(f"{message}. Lower it to {limit}.")
        log.warning(f"{message} (max_position_embeddings).")
