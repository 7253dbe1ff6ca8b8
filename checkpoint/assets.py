"""Assets are the small files of an export, and a note of its source's form. Every checkpoint holds them too."""

import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save

from isotrain.checkpoint.config_files import (
    CONFIG,
    GENERATION_CONFIG,
    config_file,
    generation_file,
    tokenizer_files,
    with_defaults,
)
from isotrain.checkpoint.source import SOURCE, Source, note_weights, read_other_files
from isotrain.configs.errors import writing
from isotrain.configs.schema import ModelConfig
from isotrain.data.corpus import Corpus
from isotrain.data.files.hub_models import model_folder, resolve_model
from isotrain.modeling.adapter_files import adapted_config, load_settings, rename_layers
from isotrain.modeling.hf_config import HFConfig, is_classifier, vocab_size, with_vocabulary
from isotrain.modeling.lora import ADAPTER, exclude_parts
from isotrain.modeling.meta_model import HFModel, build_whole_model
from isotrain.modeling.multimodal import other_parts, prefixes_in_whole, replace_prefix
from isotrain.modeling.token_rows import trained_rows

log = logging.getLogger(__name__)

Assets = dict[str, bytes]  # by file name


def build_assets(lm: HFModel, hf_config: HFConfig, config: ModelConfig, corpus: Corpus, dtype: torch.dtype) -> Assets:
    """Returns the source's files as training leaves them, with the tokenizer's, and any code or adapter settings."""
    is_text_model_alone = type(lm.config) is not type(hf_config)
    # Without weights for its other parts, or a class for it as a reward model, there is no whole model to export.
    stays_alone = is_text_model_alone and (not config.model_path or hasattr(lm, "score"))
    has_its_weights = bool(config.model_path) and not stays_alone

    source = Source(compute_dtype=str(dtype).removeprefix("torch."))
    variables = corpus.config.chat_template_kwargs if corpus.trains_on_chats else {}
    tokenizer = with_defaults(corpus.tokenizer, variables)
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        for part in (lm, tokenizer):
            if type(part).__module__.startswith("transformers_modules"):  # it came with its own code
                custom_object_save(part, folder)
        if config.lora.enable:
            settings = _adapter_settings(lm, config)
            if is_text_model_alone and not stays_alone:
                _address_whole_model(settings, source, lm, hf_config)
            settings.save_pretrained(folder)
        assets = read_other_files(config, has_its_weights) | read_assets(Path(folder))

        trained = _trained_config(lm, hf_config, config)
        if stays_alone:
            trained = _text_config(lm, hf_config)
            assets = {name: content for name, content in assets.items() if "processor" not in name}
            assets[CONFIG] = trained.to_json_string().encode()
        else:
            stored = assets.get(CONFIG) or Path(model_folder(config.source)).read_bytes()  # a path may name the file
            assets[CONFIG] = config_file(stored, trained)
        assets |= tokenizer_files(tokenizer, config, trained)

    if has_its_weights:
        assets |= note_weights(source, lm, hf_config, config)
    _add_stop_ids(assets, lm, hf_config, config, corpus.stop_ids)
    return assets | {SOURCE: source.to_bytes()}


def read_assets(folder: Path) -> Assets:
    assets = {}
    for path in folder.rglob("*"):
        if path.is_file():
            assets[str(path.relative_to(folder))] = path.read_bytes()
    return assets


def _trained_config(lm: HFModel, hf_config: HFConfig, config: ModelConfig) -> HFConfig:
    """Returns the source's config, which has the recipe's overrides, with what building the model has changed."""
    trained = copy.deepcopy(hf_config)
    if config.lora.adapter_path:
        trained = adapted_config(trained, lm, config.lora.adapter_path)
    trained = with_vocabulary(trained, vocab_size(lm.config))
    has_another_head = is_classifier(hf_config) != hasattr(lm, "score")
    if has_another_head or not (hf_config.architectures or config.model_path):
        trained.architectures = [type(lm).__name__]
    return trained


def _text_config(lm: HFModel, hf_config: HFConfig) -> HFConfig:
    text_config = copy.deepcopy(lm.config)
    text_config.architectures = [type(lm).__name__]
    text_config.dtype = hf_config.dtype or hf_config.get_text_config().dtype
    return text_config


def _add_stop_ids(assets: Assets, lm: HFModel, hf_config: HFConfig, config: ModelConfig, taught: list[int]) -> None:
    """Makes the export stop at the tokens that the data ends its answers on."""
    if not lm.can_generate():
        assets.pop(GENERATION_CONFIG, None)
        return
    settings = generation_file(assets.get(GENERATION_CONFIG), config, hf_config, taught)
    if settings:
        assets[GENERATION_CONFIG] = settings


def _adapter_settings(lm: HFModel, config: ModelConfig) -> Any:
    """Returns the settings with which peft loads the exported adapter."""
    settings = copy.deepcopy(lm.peft_config[ADAPTER])
    settings.base_model_name_or_path = config.model_path
    if config.revision:
        settings.revision = resolve_model(config.source, "model").commit
    settings.inference_mode = True
    settings.trainable_token_indices = trained_rows(lm) or None
    in_full = []
    if config.lora.adapter_path:
        stored = load_settings(config.lora.adapter_path).modules_to_save or ()
        in_full = [name for name in stored if name not in ("score", "classifier")]
    if hasattr(lm, "score"):
        in_full.append("score")
    settings.modules_to_save = in_full or None
    return settings


def _address_whole_model(settings: Any, source: Source, lm: HFModel, hf_config: HFConfig) -> None:
    """Makes an adapter of the text model one that peft loads on the source's own class."""
    if hf_config.architectures == [type(lm).__name__]:
        return
    whole = build_whole_model(hf_config)
    if whole is None:
        return
    log.info(f"The adapter will be for {type(whole).__name__}: load its base with AutoModelForImageTextToText.")
    if isinstance(settings.target_modules, str):  # a pattern can't be renamed, so its matches take its place
        layers = dict(lm.named_modules())
        adapted = [path for path, layer in layers.items() if hasattr(layer, "lora_A")]
        settings.target_modules = {path for path in adapted if not hasattr(layers[path], "parameter_name")}
    source.adapter_prefixes = prefixes_in_whole(lm, whole)
    rename_layers(settings, lambda name: replace_prefix(name, source.adapter_prefixes))
    exclude_parts(settings, other_parts(whole))
