"""What a checkpoint notes about the model that its run began from, so that an export can take that model's form."""

import dataclasses
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from isotrain.checkpoint.tensor_files import METADATA, Header, read_header
from isotrain.configs.errors import UserError
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import list_model_files, model_file
from isotrain.data.files.model_files import is_settings_file, is_tokenizer_file, lasting_files
from isotrain.modeling.hf_config import HFConfig, is_classifier, load_hf_config
from isotrain.modeling.meta_model import HFModel, build_meta_model, plain_copy
from isotrain.modeling.stored_keys import StoredKeys
from isotrain.modeling.weights import fingerprint_model, weight_files

log = logging.getLogger(__name__)

SOURCE = "isotrain_source.json"  # among a checkpoint's assets, and never in an export
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_MOST_HELD_BYTES = 2**20  # of one file that no loader needs


@dataclass
class Source:
    """It is empty for random weights, and in the checkpoints of releases that had no such note."""

    headers: dict[str, Header] = field(default_factory=dict)  # by the name of each file of weights
    unused_keys: list[str] = field(default_factory=list)  # tensors that the model doesn't load
    dropped_keys: list[str] = field(default_factory=list)  # those that the recipe or the task took out of the model
    large_files: list[str] = field(default_factory=list)  # these aren't in each checkpoint, so the export fetches them
    # If the text model trains alone, its names' prefixes map to those in the whole model, which an adapter must have.
    adapter_prefixes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_assets(cls, assets: dict[str, bytes]) -> Self:
        return cls(**json.loads(assets.get(SOURCE, "{}")))

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()


def note_weights(source: Source, lm: HFModel, hf_config: HFConfig, config: ModelConfig) -> dict[str, bytes]:
    """Notes how the weights are stored, and which of them the model doesn't load. Returns their index, if any."""
    names = [WEIGHTS]
    files = {}
    if not model_file(config.source, WEIGHTS):
        files[WEIGHTS_INDEX] = Path(model_file(config.source, WEIGHTS_INDEX) or "").read_bytes()
        names = sorted(set(json.loads(files[WEIGHTS_INDEX])["weight_map"].values()))
    source.headers = dict(zip(names, map(read_header, weight_files(config.source)), strict=True))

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


def read_other_files(source: Source, config: ModelConfig, has_its_weights: bool) -> dict[str, bytes]:
    """Returns the source's files but for its weights and its tokenizer, and notes those that are too large to hold.

    Without its weights, a model's card and the like would describe another model, so only its settings are kept.
    """
    files = {}
    for name in lasting_files(list_model_files(config.source)):
        if is_tokenizer_file(name) or not (has_its_weights or is_settings_file(name)):
            continue
        if "/" in name:
            source.large_files.append(name)
            continue
        path = fetch(config.source, name)
        if path and os.path.getsize(path) > _MOST_HELD_BYTES and not is_settings_file(name):
            source.large_files.append(name)
        elif path:
            files[name] = Path(path).read_bytes()
    return files


def check_source(config: ModelConfig, fingerprint: str) -> None:
    """Makes sure that the weights which training didn't hold can still be had from the model that it began from."""
    if not (config.model_path or config.lora.adapter_path):  # they are drawn from the seed
        return
    remedy = "Name that model's place in --model-path of `isotrain export`."
    try:
        is_same = fingerprint_model(config) == fingerprint
    except (UserError, OSError):
        raise UserError(f"What didn't train is in {config.source}, which can't be read. {remedy}") from None
    if not is_same:
        raise UserError(f"{config.source} is not the model that was adapted. {remedy}")


def fetch(model: str, name: str) -> str | None:
    """Returns one of a model's files. A picture that can't be had is no reason to lose a run, so this only warns."""
    with suppress(UserError):
        path = model_file(model, name)
        if path and os.access(path, os.R_OK):
            return path
    log.warning(f"Can't read {name} of {model}, so the export goes without it.")
    return None
