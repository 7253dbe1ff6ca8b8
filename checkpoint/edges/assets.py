"""Assets are an export's small files and a note of its source, from which it takes its form. Checkpoints hold them.

They are the source's own config, generation config and tokenizer, with only what the run has changed written in.
"""

import copy
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from isotrain.checkpoint.edges.files import METADATA, Files, Header, read_files, read_header, write_files
from isotrain.common import hub_models
from isotrain.common.errors import UserError, writing
from isotrain.common.hub_models import files_that_may_leave, is_tokenizer_file, list_model_files, model_file
from isotrain.configs.schema import ModelConfig
from isotrain.data.edges.corpus import Corpus
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import TOKEN_IDS, HFConfig, is_classifier, vocab_size, with_vocabulary
from isotrain.modeling.edges.meta_model import HFModel
from isotrain.modeling.edges.weights import open_weights, weight_files

log = logging.getLogger(__name__)

SOURCE = "isotrain_source.json"  # among a checkpoint's assets, and never in an export
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_PROBE = " The Caf\u00e9's 1234.5\n\n\tcaf\u0065\u0301  x_y"  # on which tokenizers that normalise or split differ

Fields = dict[str, Any]  # of a JSON file


@dataclass
class Source:
    """What an export needs to know of the starting model. It is empty for random weights."""

    headers: dict[str, Header] = field(default_factory=dict)  # by the name of each file of weights, without offsets
    dropped_keys: list[str] = field(default_factory=list)  # tensors that the recipe or the task took out of the model
    # If the text model trains alone, its names' prefixes map to those in the whole model, which an adapter must have.
    adapter_prefixes: dict[str, str] = field(default_factory=dict)
    card: dict[str, Any] = field(default_factory=dict)  # its name on the hub, and its licence
    narrow_dtypes: list[str] = field(default_factory=list)  # that hold its values exactly, however it stores them
    compute_dtype: str = ""  # of the run

    @classmethod
    def from_assets(cls, assets: Files) -> Self:
        stored = json.loads(assets.get(SOURCE, "{}"))
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__})

    def to_assets(self) -> Files:
        return {SOURCE: json.dumps(vars(self), separators=(",", ":"), default=str).encode()}

    def card_for(self, library: str, task: str, step: int) -> Files:
        header = yaml.safe_dump(self.card | {"library_name": library, "tags": ["isotrain"]})
        what = "LoRA adapter" if library == "peft" else "model"
        start = f", from {self.card['base_model']}" if "base_model" in self.card else ""
        text = f"This {what} was trained with isotrain's {task} task for {step:,} steps{start}."
        return {"README.md": f"---\n{header}---\n\n{text}\n".encode()}


def build_assets(lm: HFModel, hf_config: HFConfig, config: ModelConfig, corpus: Corpus, dtype: torch.dtype) -> Files:
    """Returns the source's files as training leaves them, with the tokenizer's, and any code or adapter settings."""
    # A multimodal model may be built as its text model alone. Without weights for its other parts, or a class for it as
    # a reward model, there is then no whole model to export.
    stays_alone = type(lm.config) is not type(hf_config) and (not config.model_path or hasattr(lm, "score"))
    has_its_weights = bool(config.model_path) and not stays_alone
    source, tokenizer = Source(compute_dtype=str(dtype).removeprefix("torch.")), corpus.tokenizer
    if corpus.trains_on_chats and corpus.config.chat_template_kwargs:
        from isotrain.checkpoint.options.rewrites import with_defaults

        tokenizer = with_defaults(tokenizer, corpus.config.chat_template_kwargs)

    names = [name for name in list_model_files(config.source) if not is_tokenizer_file(name) and name != ADAPTER_CONFIG]
    names = [name for name in names if has_its_weights or not hub_models.is_licence(name)]
    assets = files_that_may_leave(names, lambda name: Path(model_file(config.source, name) or name).read_bytes())
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        for part in filter(_has_own_code, (lm, tokenizer)):
            custom_object_save(part, folder)
        if config.lora.enable:
            from isotrain.checkpoint.options.frozen import adapter_settings

            adapter_settings(lm, lm.config if stays_alone else hf_config, config, source).save_pretrained(folder)
        assets |= read_files(Path(folder))

        if stays_alone:
            from isotrain.checkpoint.options.rewrites import write_text_config

            trained = write_text_config(assets, lm, hf_config)
        else:
            trained = _write_config(assets, lm, hf_config, config)
        assets |= tokenizer_files(tokenizer, config, trained)

    if has_its_weights:
        assets |= _note_weights(source, lm, hf_config, config)
    if lm.can_generate():
        _write_stop_ids(assets, config, hf_config, corpus.stop_ids)
    else:
        assets.pop(GENERATION_CONFIG, None)
    return assets | source.to_assets()


def _has_own_code(part: object) -> bool:
    return type(part).__module__.startswith("transformers_modules")


def _note_weights(source: Source, lm: HFModel, hf_config: HFConfig, config: ModelConfig) -> Files:
    """Notes how the weights are stored, and which of them the model has lost. Returns their index, if any."""
    names, index = [WEIGHTS], {}
    if not model_file(config.source, WEIGHTS):
        index[WEIGHTS_INDEX] = Path(model_file(config.source, WEIGHTS_INDEX) or "").read_bytes()
        names = sorted(set(json.loads(index[WEIGHTS_INDEX])["weight_map"].values()))
    for name, path in zip(names, weight_files(config.source), strict=True):
        header, _ = read_header(path)
        source.headers[name] = {METADATA: header.pop(METADATA, None)}
        for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
            source.headers[name][key] = {"dtype": header[key]["dtype"], "shape": header[key]["shape"]}

    if hub_models.is_hub_name(config.source):  # a local path is nobody else's business
        source.card["base_model"] = str(config.source)
    with suppress(UserError, OSError, ValueError, LookupError, AttributeError, yaml.YAMLError):  # it has no such card
        card = yaml.safe_load(Path(model_file(config.source, "README.md") or "").read_text("utf-8-sig").split("---")[1])
        source.card |= {name: card[name] for name in ("license", "license_name", "license_link") if card.get(name)}

    weights = open_weights(config.source)
    matrices = [tensor for tensor in weights.values() if len(tensor.get_shape()) == 2]
    sample = torch.cat([tensor[-1:].flatten().float() for tensor in matrices[:64]])
    for name in ("bfloat16", "float16"):
        if sample.to(getattr(torch, name)).float().allclose(sample, 0, 1e-7):
            source.narrow_dtypes.append(name)

    if config.model_config or is_classifier(hf_config) != hasattr(lm, "score"):
        from isotrain.checkpoint.options.frozen import dropped_keys

        source.dropped_keys = dropped_keys(lm, config, weights)
    return index


def json_file(fields: Fields) -> bytes:
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


@contextmanager
def editing(files: Files, name: str, creates: bool = False) -> Iterator[Fields]:
    """Gives a JSON file's fields, and writes them back if they have changed. A missing file stays so by default."""
    fields = json.loads(files.get(name, "{}"))
    yield fields
    if fields != json.loads(files.get(name, "{}")) and (creates or name in files):
        files[name] = json_file(fields)


def _write_config(assets: Files, lm: HFModel, hf_config: HFConfig, config: ModelConfig) -> HFConfig:
    """Writes in what the recipe and building the model have changed, and returns the config that the export has."""
    folder = hub_models.model_folder(config.source)
    assets[CONFIG] = assets.get(CONFIG) or Path(folder).read_bytes()  # a path may name the file
    trained = copy.deepcopy(hf_config)
    if config.lora.adapter_path:
        from isotrain.modeling.options.lora import adapted_config

        trained = adapted_config(trained, lm, config.lora.adapter_path)
    trained = with_vocabulary(trained, vocab_size(lm.config))
    original = AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    if is_classifier(hf_config) != hasattr(lm, "score") or not (hf_config.architectures or config.model_path):
        with editing(assets, CONFIG) as fields:
            fields["architectures"] = trained.architectures = original.architectures = [type(lm).__name__]
    if trained.to_dict() != original.to_dict():
        from isotrain.checkpoint.options.rewrites import config_file

        assets[CONFIG] = config_file(assets[CONFIG], trained)
    return trained


def stop_ids_of(config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> set[int]:
    """Returns every token that ends an answer: those of the starting model, and those that the data ends on."""
    return {*_stop_ids(_starting_settings(config, hf_config)), *taught}


def _write_stop_ids(assets: Files, config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> None:
    """Makes the export stop at the `taught` tokens too."""
    settings = _starting_settings(config, hf_config)
    fields = json.loads(settings.to_json_string())
    with suppress(KeyError, ValueError):
        fields = json.loads(assets[GENERATION_CONFIG])
    ids = {name: getattr(settings, name) for name in TOKEN_IDS}
    if new_ids := [token for token in dict.fromkeys(taught) if token not in _stop_ids(settings)]:
        ids["eos_token_id"] = _stop_ids(settings) + new_ids
    if changed := {name: value for name, value in ids.items() if fields.get(name) != value}:
        fields.pop("_from_model_config", None)  # or loading would derive the settings from the config again
        assets[GENERATION_CONFIG] = json_file(fields | changed)


def _starting_settings(config: ModelConfig, hf_config: HFConfig) -> Any:
    """Random weights have learned none of the ids in a stored file, which may be another tokenizer's."""
    derived = GenerationConfig.from_model_config(copy.deepcopy(hf_config))
    try:
        settings = GenerationConfig.from_pretrained(hub_models.model_folder(config.source))
    except (OSError, ValueError):
        return derived
    for name in () if config.model_path else TOKEN_IDS:
        setattr(settings, name, getattr(derived, name))
    return settings


def _stop_ids(settings: Any) -> list[int]:
    ids = settings.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def tokenizer_files(tokenizer: Any, config: ModelConfig, hf_config: HFConfig) -> Files:
    """Returns files from which `AutoTokenizer` loads `tokenizer` as it is now, in a folder with this model's config."""
    folder = Path(tokenizer.name_or_path).absolute()
    names = [name for name in list_model_files(str(folder)) if is_tokenizer_file(name) or name.endswith(".py")]
    files = files_that_may_leave(names, lambda name: (folder / name).read_bytes())
    original = load_tokenizer(config)
    if any(getattr(tokenizer, x) != getattr(original, x) for x in ("added_tokens_decoder", "special_tokens_map")):
        from isotrain.checkpoint.options.rewrites import write_tokens

        write_tokens(files, tokenizer, original)
    if tokenizer.chat_template != original.chat_template:
        _write_template(files, tokenizer.chat_template)
    if _has_own_code(tokenizer) or _loads_as(files, tokenizer, hf_config):
        return files

    # transformers also goes by a model's type and its name on the hub, so the same files may load differently here.
    # This spells the whole tokenizer out, for the class that takes tokenizer.json as it is in any version.
    files[TOKENIZER] = tokenizer.backend_tokenizer.to_str(pretty=True).encode()
    with editing(files, TOKENIZER_CONFIG, creates=True) as fields:
        fields |= tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if not _loads_as(files, tokenizer, hf_config):
        log.warning(
            f"Beside a {hf_config.model_type} model, AutoTokenizer reads this tokenizer's files in another way than "
            "training does. Load the export's tokenizer with PreTrainedTokenizerFast."
        )
    return files


def _write_template(files: Files, template: str | dict[str, str]) -> None:
    """Puts the template wherever the source has one. If it has none, that is where its transformers would look."""
    for name in [name for name in files if name.startswith("additional_chat_templates/")]:
        del files[name]
    if isinstance(template, dict):  # only files can hold several, and they take precedence
        for name, text in template.items():
            files[_TEMPLATE if name == "default" else f"additional_chat_templates/{name}.jinja"] = text.encode()
        return
    with editing(files, "chat_template.json") as fields:  # a processor's
        fields["chat_template"] = template
    with editing(files, TOKENIZER_CONFIG) as fields:
        if "chat_template" in fields or ("added_tokens_decoder" in fields and _TEMPLATE not in files):
            fields["chat_template"] = template
    if _TEMPLATE in files or "chat_template" not in fields:
        files[_TEMPLATE] = template.encode()


def _loads_as(files: Files, tokenizer: Any, hf_config: HFConfig) -> bool:
    def behaviour(tokenizer: Any) -> list[Any]:
        ids = tokenizer.encode(_PROBE + " a".join(sorted(tokenizer.get_added_vocab())), verbose=False)
        return [tokenizer.get_vocab(), ids, tokenizer.chat_template, tokenizer.eos_token_id]

    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        hf_config = copy.deepcopy(hf_config)
        hf_config.name_or_path = folder
        with suppress(Exception):  # transformers raises a dozen kinds
            loaded = AutoTokenizer.from_pretrained(folder, config=hf_config, trust_remote_code=False)
            return behaviour(loaded) == behaviour(tokenizer)
    return False
