"""Assets are an export's small files and a note of its source, from which it takes its form. Checkpoints hold them."""

import copy
import dataclasses
import json
import logging
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from transformers.dynamic_module_utils import custom_object_save

from isotrain.checkpoint.edges.config_files import (
    CONFIG,
    GENERATION_CONFIG,
    config_file,
    generation_file,
    tokenizer_files,
    with_defaults,
)
from isotrain.checkpoint.edges.provenance import is_same
from isotrain.checkpoint.edges.tensor_files import METADATA, Header, read_header
from isotrain.common.errors import UserError, writing
from isotrain.common.hub_models import (
    files_that_may_leave,
    is_hub_name,
    is_licence,
    is_tokenizer_file,
    list_model_files,
    model_file,
    model_folder,
    resolve_model,
)
from isotrain.configs.schema import ModelConfig
from isotrain.data.edges.corpus import Corpus
from isotrain.modeling.edges.hf_config import HFConfig, is_classifier, load_hf_config, vocab_size, with_vocabulary
from isotrain.modeling.edges.meta_model import HFModel, build_meta_model, build_whole_model, plain_copy
from isotrain.modeling.edges.multimodal import other_parts, prefixes_in_whole, replace_prefix
from isotrain.modeling.edges.names import ADAPTER
from isotrain.modeling.edges.stored_keys import StoredKeys
from isotrain.modeling.edges.weights import fingerprint_model, open_weights, weight_files
from isotrain.modeling.options.adapter_files import adapted_config, load_settings, rename_layers
from isotrain.modeling.options.lora import exclude_parts
from isotrain.modeling.options.token_rows import trained_rows

log = logging.getLogger(__name__)

SOURCE = "isotrain_source.json"  # among a checkpoint's assets, and never in an export
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

CARD = "README.md"

Assets = dict[str, bytes]  # by file name


@dataclass
class Source:
    """It is empty for random weights, and in the checkpoints of releases that had no such note."""

    headers: dict[str, Header] = field(default_factory=dict)  # by the name of each file of weights
    unused_keys: list[str] = field(default_factory=list)  # tensors that the model doesn't load
    dropped_keys: list[str] = field(default_factory=list)  # those that the recipe or the task took out of the model
    # If the text model trains alone, its names' prefixes map to those in the whole model, which an adapter must have.
    adapter_prefixes: dict[str, str] = field(default_factory=dict)
    card: dict[str, Any] = field(default_factory=dict)  # its name on the hub, and its licence
    narrow_dtypes: list[str] = field(default_factory=list)  # that hold its values exactly, however it stores them
    compute_dtype: str = ""  # of the run

    @classmethod
    def from_assets(cls, assets: dict[str, bytes]) -> Self:
        stored = json.loads(assets.get(SOURCE, "{}"))
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__})

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":"), default=str).encode()


def note_weights(source: Source, lm: HFModel, hf_config: HFConfig, config: ModelConfig) -> dict[str, bytes]:
    """Notes how the weights are stored, and which of them the model doesn't load. Returns their index, if any."""
    names = [WEIGHTS]
    files = {}
    if not model_file(config.source, WEIGHTS):
        files[WEIGHTS_INDEX] = Path(model_file(config.source, WEIGHTS_INDEX) or "").read_bytes()
        names = sorted(set(json.loads(files[WEIGHTS_INDEX])["weight_map"].values()))
    source.headers = dict(zip(names, map(read_header, weight_files(config.source)), strict=True))
    source.card = card_fields(config.source)
    matrices = [tensor for tensor in open_weights(config.source).values() if len(tensor.get_shape()) == 2]
    sample = torch.cat([tensor[-1:].flatten().float() for tensor in matrices[:64]])
    dtypes = ("bfloat16", "float16")
    source.narrow_dtypes = [
        name for name in dtypes if sample.to(getattr(torch, name)).float().allclose(sample, 0, 1e-7)
    ]

    keys = [key for header in source.headers.values() for key in header if key != METADATA]
    unused = StoredKeys(plain_copy(lm), keys).unused
    source.unused_keys = unused
    if unused and (config.model_config or is_classifier(hf_config) != hasattr(lm, "score")):
        source.unused_keys = _never_used(unused, config)
        source.dropped_keys = sorted(set(unused) - set(source.unused_keys))
    return files


def _never_used(keys: list[str], config: ModelConfig) -> list[str]:
    """Returns those keys that the source's own model doesn't load either, without overrides and with its own head."""
    with suppress(UserError):  # it may not build without the overrides
        hf_config = load_hf_config(dataclasses.replace(config, model_config={}))
        own_model = build_meta_model(hf_config, config.trust_remote_code, is_classifier(hf_config))
        return StoredKeys(own_model, keys).unused
    return keys


def read_other_files(config: ModelConfig, has_its_weights: bool) -> dict[str, bytes]:
    """Returns the source's settings and code, and with its weights their licences."""
    names = [name for name in list_model_files(config.source) if not is_tokenizer_file(name)]
    names = [name for name in names if name != ADAPTER_CONFIG and (has_its_weights or not is_licence(name))]
    return files_that_may_leave(names, lambda name: Path(model_file(config.source, name) or name).read_bytes())


def check_source(config: ModelConfig, fingerprint: str) -> None:
    """Makes sure that the weights which training didn't hold can still be had from the model that it began from."""
    if not (config.model_path or config.lora.adapter_path):  # they are drawn from the seed
        return
    remedy = "Name that model's place in --model-path of `isotrain export`."
    try:
        is_the_source = is_same(fingerprint_model(config), fingerprint)
    except (UserError, OSError):
        raise UserError(f"What didn't train is in {config.source}, which can't be read. {remedy}") from None
    if not is_the_source:
        raise UserError(f"{config.source} is not the model that was adapted. {remedy}")


def card_fields(model: str) -> dict[str, Any]:
    """Returns what a card says of the starting model. A local path is nobody else's business."""
    fields = {"base_model": str(model)} if is_hub_name(model) else {}
    with suppress(UserError, OSError, ValueError, LookupError, AttributeError, yaml.YAMLError):  # it has no such card
        stored = yaml.safe_load(Path(model_file(model, CARD) or "").read_text("utf-8-sig").split("---")[1])
        fields |= {name: stored[name] for name in ("license", "license_name", "license_link") if stored.get(name)}
    return fields


def card(fields: dict[str, Any], library: str, task: str, step: int) -> bytes:
    header = yaml.safe_dump(fields | {"library_name": library, "tags": ["isotrain"]})
    what = "LoRA adapter" if library == "peft" else "model"
    start = f", from {fields['base_model']}" if "base_model" in fields else ""
    return (
        f"---\n{header}---\n\nThis {what} was trained with isotrain's {task} task for {step:,} steps{start}.\n".encode()
    )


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
