"""Starting weights: from safetensors or a seed, straight into each rank's shards."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedConfig

from isotrain.common.errors import UserError, reason
from isotrain.common.hub_models import is_hub_name, model_file, model_folder
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.files.storage import checksums, stride_for
from isotrain.modeling.edges.initialize import RandomWeights, grow_embedding
from isotrain.modeling.edges.meta_model import (
    HFModel,
    allocate,
    owner_of,
    plain_copy,
    stored_tensors,
    tied_names,
    unquantized_shapes,
    vocabulary_layers,
)
from isotrain.modeling.edges.names import base_name, is_adapter, keys_of_other_parts
from isotrain.modeling.edges.stored_keys import StoredKeys
from isotrain.modeling.model import Model
from isotrain.parallel.edges.tensors import local, local_rows
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

LazyTensor = Any  # a tensor, or a safetensors slice that reads only the part that it is indexed with
Loader = Callable[[], LazyTensor]  # reads, assembles or draws one tensor when it is called

_LEFTOVERS = ("inv_freq", "attn.bias", "masked_bias", "lm_head.weight")


def weight_files(path: str, stem: str = "model") -> list[str]:
    """Returns the safetensors files of a folder or a hub model, downloading them if need be."""
    if is_hub_name(path):
        from isotrain.common.options.hub_models import resolve_model

        path = resolve_model(path, "model")  # once, so that all files are of one commit
    find: Callable[[str], Any] = partial(model_file, path)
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


def fingerprint_model(config: ModelConfig) -> str:
    """Hashes the config and the weights, so that a moved model is still the same one.

    The first part is all that earlier releases stored. The second covers every tensor, and a large one by its ends.
    """
    stored, _ = PreTrainedConfig.get_config_dict(model_folder(config.source))  # the loaded one varies with transformers
    fields = {name: value for name, value in stored.items() if name[:1] != "_" and name != "transformers_version"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    files = []
    if config.model_path:
        files += weight_files(config.model_path)
    if config.lora.adapter_path:
        files += weight_files(config.lora.adapter_path, "adapter_model")
    spans = []
    for file in files:
        size = os.path.getsize(file)
        with open(file, "rb") as stream, suppress(ValueError, LookupError):  # loading will say what is wrong
            for sample in range(64):
                stream.seek(size * sample // 64)
                digest.update(stream.read(4096))
            stream.seek(0)
            header = stream.read(min(size, 10**8, int.from_bytes(stream.read(8), "little")))
            offsets = sorted(
                entry["data_offsets"] for key, entry in json.loads(header).items() if key != "__metadata__"
            )
            spans += [(file, 8 + len(header) + start, 8 + len(header) + stop) for start, stop in offsets]
    content = checksums(spans, stride_for(sum(map(os.path.getsize, files))))
    return f"{digest.hexdigest()}:{hashlib.sha256(repr(content).encode()).hexdigest()}"


def load_weights(
    model: Model, config: Config, world: World, source: ModelConfig | None = None, resumes: bool = False
) -> None:
    """Gives a sharded meta model its starting weights. If it `resumes`, what trains is left to the checkpoint.

    `source` names the model to load, if that is not the recipe's own.
    """
    source = source or config.model
    quantized = {}
    if source.lora.quantize:
        from isotrain.modeling.options.adapter_files import import_bitsandbytes
        from isotrain.modeling.options.quantize import quantized_layers

        import_bitsandbytes()  # so that its lack shows before the weights are downloaded
        quantized = {f"{path}.weight": layer for path, layer in quantized_layers(model.lm).items()}
    allocate(model, world.device, config.train.accelerator.fsdp_config.offload)
    tensors = stored_tensors(model.lm)
    names = [name for name in unquantized_shapes(model.lm, tensors) if not (resumes and tensors[name].requires_grad)]
    if names and source.model_path:
        log.info(f"Loading the weights of {source.model_path}.")
    elif not resumes:
        log.info("Drawing random weights.")
    is_silent = None if log.isEnabledFor(logging.INFO) else True  # with None, the bar shows only on a terminal
    with world.sync_errors():
        loaders = starting_weights(model.lm, source, names, config.train.seed)
        for name, load in tqdm(loaders.items(), unit=" tensors", leave=False, disable=is_silent):
            if name in quantized:
                quantized[name].load(load(), world.device)
            else:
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
    shapes = unquantized_shapes(lm, stored_tensors(lm))
    plain = plain_copy(lm)
    random = RandomWeights(plain, seed)
    stored = _model_weights(plain, config.model_path) if config.model_path and names else {}
    adapter: dict[str, Loader] = {}
    if config.lora.adapter_path or any(map(is_adapter, shapes)):
        from isotrain.modeling.options.lora import adapter_weights

        adapter = adapter_weights(lm, config, names, stored, seed)

    loaders: dict[str, Loader] = {}
    for name in names:
        if name in adapter:
            load = adapter[name]
        elif base_name(name) in stored:
            load = stored[base_name(name)]
        elif config.model_path and not name.startswith("score."):  # a reward model's head is new
            raise missing_weights(config.model_path, name)
        elif base_name(name) in random.parameters:
            load = partial(random.draw, base_name(name))
        else:
            continue
        loaders[name] = partial(_fit_shape, lm, name, load, shapes[name], seed)
    return loaders


def missing_weights(path: str | None, name: str) -> UserError:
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
    is_embedding = owner_of(lm, name) in vocabulary_layers(lm)
    if is_embedding and stored_shape[1:] == shape[1:] and stored_shape < shape:
        return grow_embedding(value[:], shape[0], seed, name)
    raise UserError(
        f"{name} is stored with shape {list(stored_shape)}, but the model needs {list(shape)}. "
        "Check that the weights belong to this config, and what model.model_config changes."
    )


def _model_weights(plain: HFModel, path: str) -> dict[str, Loader]:
    """Returns a loader for each of a stored model's tensors, by its name in memory."""
    stored = open_weights(path)
    keys = StoredKeys(plain, stored)
    whole_numbers = {name for name, tensor in stored_tensors(plain).items() if not tensor.is_floating_point()}
    exempt = {*keys.unused, *(key for name, key in keys.renamed.items() if name in whole_numbers)}
    for key, tensor in stored.items():
        if key not in exempt and tensor.get_dtype() not in ("BF16", "F16", "F32", "F64"):
            raise UserError(
                f"{path} is quantised, and can't be trained: {key} is {tensor.get_dtype()}. Name its bf16 version."
            )
    loaders: dict[str, Loader] = {name: partial(stored.get, key) for name, key in keys.renamed.items()}
    if keys.converted:
        from isotrain.modeling.options.converted import Converted

        loaders |= {name: partial(Converted, keys, name, stored) for name in keys.converted}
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
    outside_text = keys_of_other_parts(stored)
    unused = [key for key in keys.unused if key not in outside_text and not is_leftover(key)]
    if unused:
        log.warning(f"{path} has {len(unused)} tensor(s) that this model doesn't use or train, such as {unused[0]}.")
    return loaders


def is_leftover(key: str) -> bool:
    """Says whether a stored tensor that the model doesn't load is one that no loader needs, such as a mask."""
    return key.endswith(_LEFTOVERS)
