"""What a checkpoint notes about the model that its run began from, for an export's form and its card."""

import dataclasses
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import yaml

from isotrain.checkpoint.provenance import is_same
from isotrain.checkpoint.tensor_files import METADATA, Header, read_header
from isotrain.configs.errors import UserError
from isotrain.configs.schema import ModelConfig
from isotrain.data.files.hub_models import (
    files_that_may_leave,
    is_hub_name,
    is_licence,
    is_tokenizer_file,
    list_model_files,
    model_file,
)
from isotrain.modeling.hf_config import HFConfig, is_classifier, load_hf_config
from isotrain.modeling.meta_model import HFModel, build_meta_model, plain_copy
from isotrain.modeling.stored_keys import StoredKeys
from isotrain.modeling.weights import fingerprint_model, open_weights, weight_files

SOURCE = "isotrain_source.json"  # among a checkpoint's assets, and never in an export
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

CARD = "README.md"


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
