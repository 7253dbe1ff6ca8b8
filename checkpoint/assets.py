"""Assets are all of an export but its weights. Every checkpoint holds them too, so that it can be exported later."""

import copy
import logging
import tempfile
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import writing
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import model_folder
from isotrain.modeling.hf_config import HFConfig
from isotrain.modeling.lora import ADAPTER
from isotrain.modeling.meta_model import HFModel
from isotrain.modeling.weights import stored_dtype

log = logging.getLogger(__name__)

Assets = dict[str, bytes]  # by file name


def build_assets(lm: HFModel, hf_config: HFConfig, config: ModelConfig, tokenizer: Any, stop_ids: list[int]) -> Assets:
    """Returns the files of the config, the generation settings, the tokenizer, and any code or adapter settings."""
    saved_config = copy.deepcopy(lm.config)
    saved_config.architectures = [type(lm).__name__]
    saved_config.dtype = stored_dtype(config, hf_config)
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        if lm.can_generate():
            is_head_frozen = not lm.get_output_embeddings().weight.requires_grad
            settings = _generation_settings(config, saved_config, stop_ids, is_head_frozen)
            settings.to_json_file(Path(folder, "generation_config.json"))  # save_pretrained rejects some stock ones
        saved_config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if type(lm).__module__.startswith("transformers_modules"):  # the model came with its own code
            custom_object_save(lm, folder)
        if config.lora.enable:
            _adapter_settings(lm, config).save_pretrained(folder)
        return read_assets(Path(folder))


def read_assets(folder: Path) -> Assets:
    assets = {}
    for path in folder.rglob("*"):
        if path.is_file():
            assets[str(path.relative_to(folder))] = path.read_bytes()
    return assets


@renamed_argument("architecture", "hf_config")
def stop_ids_of(config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> set[int]:
    """Returns every token that ends an answer: those of the starting model, and those that the data ends on."""
    return {*_stop_ids(_stored_settings(config, hf_config)), *taught}


def _stored_settings(config: ModelConfig, hf_config: HFConfig) -> Any:
    """Returns the starting model's generation settings."""
    try:
        return GenerationConfig.from_pretrained(model_folder(config.source))
    except (OSError, ValueError):
        return GenerationConfig.from_model_config(hf_config)


def _stop_ids(settings: Any) -> list[int]:
    if isinstance(settings.eos_token_id, int):
        return [settings.eos_token_id]
    return list(settings.eos_token_id or [])


def _generation_settings(config: ModelConfig, hf_config: HFConfig, taught: list[int], is_head_frozen: bool) -> Any:
    """Returns the starting model's generation settings, made to stop at the `taught` tokens too."""
    settings = _stored_settings(config, hf_config)
    known = _stop_ids(settings)
    new = [token for token in dict.fromkeys(taught) if token not in known]
    if new:
        settings.eos_token_id = known + new
        settings._from_model_config = False  # or loading would derive it from the config again
        if is_head_frozen:
            log.warning(
                "This model has not learned to stop at the chat template's end-of-turn token, and this recipe leaves "
                "its output layer frozen. If answers don't end, start from an instruct model or train in full."
            )
    return settings


def _adapter_settings(lm: HFModel, config: ModelConfig) -> Any:
    """Returns the settings with which peft loads the exported adapter."""
    settings = copy.deepcopy(lm.peft_config[ADAPTER])
    settings.base_model_name_or_path = config.model_path
    settings.inference_mode = True
    settings.modules_to_save = ["score"] if hasattr(lm, "score") else None
    return settings
