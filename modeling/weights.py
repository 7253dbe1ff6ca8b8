"""Starting weights: from safetensors or a seed, straight into each rank's shards."""

import copy
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from isotrain.configs.errors import UserError, reason
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.files.hub_models import is_hub_name, model_file, resolve_model
from isotrain.modeling.hf_config import HFConfig, describe_hf_config
from isotrain.modeling.initialize import RandomWeights, grow_embedding
from isotrain.modeling.lora import base_name, fresh_adapter, is_adapter, peft_name
from isotrain.modeling.meta_model import HFModel, allocate, owner_of, plain_copy, stored_tensors, tied_names
from isotrain.modeling.model import Model
from isotrain.parallel.sharding import local, local_rows
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

LazyTensor = Any  # a tensor, or a safetensors slice that reads only the part that it is indexed with
Loader = Callable[[], LazyTensor]  # reads, assembles or draws one tensor when it is called

_LEFTOVERS = ("inv_freq", "attn.bias", "masked_bias", "lm_head.weight")  # stored, and of no use to some models
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}  # by their names in safetensors


def weight_files(path: str, stem: str = "model") -> list[str]:
    """Returns the safetensors files of a folder or a hub model, downloading them if need be."""
    if is_hub_name(path):
        path = resolve_model(path, "model")  # once, so that all files are of one commit

    def find(name: str) -> Any:
        return model_file(path, name)

    try:
        names = [f"{stem}.safetensors"]
        if not find(names[0]):
            index = find(f"{stem}.safetensors.index.json")
            if index:
                weight_map = json.loads(Path(index).read_bytes())["weight_map"]
                names = sorted(set(weight_map.values()))
        files = [find(name) for name in names]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Can't read the weights of {path}: {reason(error)}.") from None
    if None in files:
        raise UserError(
            f"{path} has no {names[files.index(None)]}. isotrain reads safetensors only: convert other weights with "
            "save_pretrained, or set model.config_path instead to start from random ones."
        )
    return files


def open_weights(path: str, stem: str = "model") -> dict[str, LazyTensor]:
    """Returns the stored tensors by their keys, without reading them yet."""
    slices: dict[str, LazyTensor] = {}
    for file in weight_files(path, stem):
        try:
            handle = safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"Can't read {file}: {reason(error)}. Download or copy it again.") from None
        for key in handle.keys():  # noqa: SIM118
            slices[key] = handle.get_slice(key)
    return slices


def stored_dtype(config: ModelConfig, hf_config: HFConfig) -> torch.dtype:
    """Returns the dtype of most of the stored tensors, which a config can misstate."""
    if not config.model_path:
        return hf_config.dtype or torch.float32
    counts = Counter(tensor.get_dtype() for tensor in open_weights(config.model_path).values())
    most_common, _ = counts.most_common(1)[0]
    return _HALF_DTYPES.get(most_common, torch.float32)


def fingerprint_model(config: ModelConfig) -> str:
    """Hashes the config and samples from all over the weights, so that a moved model is still the same one."""
    digest = hashlib.sha256(describe_hf_config(config).encode())
    files = []
    if config.model_path:
        files += weight_files(config.model_path)
    if config.lora.adapter_path:
        files += weight_files(config.lora.adapter_path, "adapter_model")
    for file in files:
        size = os.path.getsize(file)
        with open(file, "rb") as stream:
            for sample in range(64):
                stream.seek(size * sample // 64)
                digest.update(stream.read(4096))
    return digest.hexdigest()


def load_weights(
    model: Model, config: Config, world: World, source: ModelConfig | None = None, resumes: bool = False
) -> None:
    """Gives a sharded meta model its starting weights. If it `resumes`, what trains is left to the checkpoint.

    `source` names the model to load, if that is not the recipe's own.
    """
    allocate(model, world.device, config.train.accelerator.fsdp_config.offload)
    tensors = stored_tensors(model.lm)
    if resumes:
        tensors = {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}
    with world.sync_errors():
        loaders = starting_weights(model.lm, source or config.model, tensors, config.train.seed)
        for name, load in loaders.items():
            _copy_own_shard(tensors[name], load())


def _copy_own_shard(target: Tensor, value: LazyTensor) -> None:
    """Copies the part of a full tensor that this rank holds, and reads no more of it than that."""
    if target.ndim == 0:
        target.detach().copy_(value[...])
        return
    shard = local_rows(target)
    if shard.stop > shard.start:
        local(target).copy_(value[shard])


def starting_weights(lm: HFModel, config: ModelConfig, names: Collection[str], seed: int) -> dict[str, Loader]:
    """Returns a loader for each named tensor. The buffers of a random model get none: they keep their values."""
    shapes = {name: tensor.shape for name, tensor in stored_tensors(lm).items()}
    plain = plain_copy(lm)
    random = RandomWeights(plain, seed)
    adapter = {}
    if config.lora.adapter_path:
        adapter = _adapter_weights(config.lora.adapter_path, shapes)
    stored = {}
    if config.model_path and names:
        stored = _model_weights(plain, config.model_path)

    loaders: dict[str, Loader] = {}
    for name in names:
        load: Loader
        if peft_name(name) in adapter:
            load = partial(adapter.get, peft_name(name))
        elif is_adapter(name) and adapter:
            raise _missing(config.lora.adapter_path, name)
        elif is_adapter(name):
            load = partial(fresh_adapter, name, shapes[name], seed)
        elif base_name(name) in stored:
            load = stored[base_name(name)]
        elif config.model_path and not name.startswith("score."):  # a reward model's head is new
            raise _missing(config.model_path, name)
        elif base_name(name) in random.parameters:
            load = partial(random.draw, base_name(name))
        else:
            continue
        loaders[name] = partial(_fit_shape, lm, name, load, shapes[name], seed)
    return loaders


def _missing(path: str | None, name: str) -> UserError:
    return UserError(
        f"{path} has no weights for {name}. "
        "Check that it is complete and made for this architecture, and what model.model_config changes."
    )


def _fit_shape(lm: HFModel, name: str, load: Loader, shape: torch.Size, seed: int) -> LazyTensor:
    """Loads a tensor in the shape that the model holds it in. Only a scalar or an embedding may have another."""
    value = load()
    stored_shape = tuple(value.shape if isinstance(value, Tensor) else value.get_shape())
    if stored_shape == shape:
        return value
    if stored_shape == () and shape == (1,):
        return value[...].reshape(1)
    is_embedding = owner_of(lm, name) in (lm.get_input_embeddings(), lm.get_output_embeddings())
    if is_embedding and stored_shape[1:] == shape[1:] and stored_shape < shape:
        return grow_embedding(value[:], shape[0], seed, name)
    raise UserError(
        f"{name} is stored with shape {list(stored_shape)}, but the model needs {list(shape)}. "
        "Check that the weights belong to this config, and what model.model_config changes."
    )


def _adapter_weights(path: str, names: Collection[str]) -> dict[str, LazyTensor]:
    """Returns a stored adapter's tensors by peft's keys. `names` are those of the model's tensors."""
    adapter = open_weights(path, "adapter_model")
    known = {peft_name(name) for name in names}
    for key in adapter:
        if is_adapter(key) and key not in known:
            raise UserError(f"{path} holds {key}, which this model has no place for.")
    return adapter


def _model_weights(plain: HFModel, path: str) -> dict[str, Loader]:
    """Returns a loader for each of a stored model's tensors, by its name in memory."""
    loaders = _converted(plain, open_weights(path))
    for name, first in tied_names(plain).items():
        if name not in loaders:
            continue
        load = loaders.pop(name)
        if first not in loaders:
            loaders[first] = load
        elif not torch.equal(load()[:64], loaders[first]()[:64]):
            raise UserError(
                f"{path} stores {name} and {first} with different values, but its config ties them. "
                "Set model.model_config.tie_word_embeddings to false."
            )
    expected = plain.state_dict()
    unused = [name for name in loaders if name not in expected and not name.endswith(_LEFTOVERS)]
    if unused:
        log.warning(f"{path} has {len(unused)} tensor(s) that this model doesn't use, such as {unused[0]}.")
    return loaders


def _converted(plain: HFModel, stored: dict[str, LazyTensor]) -> dict[str, Loader]:
    """Applies transformers' own renaming and fusing, as of per-expert keys. This is its private API."""
    rules = conversion_mapping.get_model_conversion_mapping(plain)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    expected = plain.state_dict()

    loaders: dict[str, Loader] = {}
    # A converter makes one or more tensors from several stored ones. By the name of the first that it makes, this
    # holds the stored keys, each with the pattern that it matched.
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(
            key, renamings, converters, plain.base_model_prefix, expected
        )
        if name not in expected and key in expected:
            loaders[key] = partial(stored.get, key)
        elif pattern is None or name not in expected:
            loaders[name] = partial(stored.get, key)
        else:
            parts.setdefault(name, []).append((key, pattern))

    def convert(rule: Any, first: str, name: str) -> LazyTensor:
        converter = copy.deepcopy(rule)
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, stored[key][...])
        try:
            value = converter.convert(first, model=plain, config=plain.config)[name]
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"Can't assemble {name} from the stored weights: {reason(error)}.") from None
        return value[0] if isinstance(value, list) else value

    for first, matches in parts.items():
        _, pattern = matches[0]
        rule = next(rule for rule in converters if pattern in rule.source_patterns)
        for target in rule.target_patterns:
            name = first.replace(rule.target_patterns[0], target)
            loaders[name] = partial(convert, rule, first, name)
    return loaders
