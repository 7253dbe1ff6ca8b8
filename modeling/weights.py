"""Starting weights: from safetensors or a seed, straight into each rank's shards."""

import copy
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import conversion_mapping, core_model_loading
from transformers.utils import cached_file

from isotrain.configs.errors import UserError, reason
from isotrain.configs.loader import locate
from isotrain.configs.schema import Config, ModelConfig
from isotrain.modeling.hf_config import describe_hf_config
from isotrain.modeling.initialize import RandomWeights, grown
from isotrain.modeling.lora import base_name, fresh_adapter, is_adapter, peft_name
from isotrain.modeling.meta_model import HFModel, allocate, build_meta_model, stored_tensors, tied_names
from isotrain.modeling.model import Model
from isotrain.parallel.sharding import local, local_rows
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

Lazy = Any  # a tensor, or a safetensors slice that reads only the rows asked for
Source = Callable[[], Lazy]
_LEFTOVERS = ("inv_freq", "attn.bias", "masked_bias", "lm_head.weight")  # stored, and of no use to some models
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def weight_files(path: str, stem: str = "model") -> list[str]:
    """The safetensors files of a folder or a hub model, downloading them if need be."""

    def find(name: str) -> Any:
        return cached_file(locate(path), name, _raise_exceptions_for_missing_entries=False)

    try:
        names = [f"{stem}.safetensors"]
        if not find(names[0]) and (index := find(f"{stem}.safetensors.index.json")):
            names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        files = [find(name) for name in names]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Can't read the weights of {path}: {reason(error)}.") from None
    if None in files:
        raise UserError(
            f"{path} has no {names[files.index(None)]}. isotrain reads safetensors only: convert other weights with "
            "save_pretrained, or set model.config_path instead to start from random ones."
        )
    return files


def open_weights(path: str, stem: str = "model") -> dict[str, Lazy]:
    slices: dict[str, Lazy] = {}
    for file in weight_files(path, stem):
        try:
            handle = safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"Can't read {file}: {reason(error)}. Download or copy it again.") from None
        slices |= {key: handle.get_slice(key) for key in handle.keys()}  # noqa: SIM118
    return slices


def source_dtype(config: ModelConfig, hf_config: Any) -> torch.dtype:
    """The type of most stored tensors, which a config can misstate."""
    if not config.model_path:
        return hf_config.dtype or torch.float32
    kinds = Counter(lazy.get_dtype() for lazy in open_weights(config.model_path).values())
    return _DTYPES.get(kinds.most_common(1)[0][0], torch.float32)


def fingerprint_model(config: ModelConfig) -> str:
    """Of the config and of samples from all over the weights, so that a moved model is still the same one."""
    digest = hashlib.sha256(describe_hf_config(config).encode())
    files = weight_files(config.model_path) if config.model_path else []
    for file in files + (weight_files(config.lora.adapter_path, "adapter_model") if config.lora.adapter_path else []):
        with open(file, "rb") as stream:
            for sample in range(64):
                stream.seek(os.path.getsize(file) * sample // 64)
                digest.update(stream.read(4096))
    return digest.hexdigest()


def load_weights(
    model: Model, config: Config, world: World, source: ModelConfig | None = None, resumes: bool = False
) -> None:
    """Give a sharded meta model its starting weights. If it `resumes`, what trains is left to the checkpoint."""
    allocate(model, world.device, config.train.accelerator.fsdp_config.offload)
    tensors = {name: x for name, x in stored_tensors(model.lm).items() if not (resumes and x.requires_grad)}
    with world.sync_errors():
        for name, get in starting_weights(model.lm, source or config.model, tensors, config.train.seed).items():
            target, value = tensors[name], get()
            if target.ndim == 0:
                target.detach().copy_(value[...])
            elif (rows := local_rows(target)).stop > rows.start:
                local(target).copy_(value[rows])


def starting_weights(lm: HFModel, config: ModelConfig, names: Collection[str], seed: int) -> dict[str, Source]:
    """How to get each named tensor of `lm`. The buffers of a random model are left out: they keep their values."""
    shapes = {name: tensor.shape for name, tensor in stored_tensors(lm).items()}
    adapter = open_weights(config.lora.adapter_path, "adapter_model") if config.lora.adapter_path else {}
    known = {peft_name(name) for name in shapes}
    if strangers := [key for key in adapter if is_adapter(key) and key not in known]:
        raise UserError(f"{config.lora.adapter_path} holds {strangers[0]}, which this model has no place for.")
    plain = build_meta_model(lm.config, config.trust_remote_code, scores=hasattr(lm, "score"))
    stored = _stored_weights(plain, config.model_path) if config.model_path and names else {}
    random = RandomWeights(plain, seed)

    sources: dict[str, Source] = {}
    for name in names:
        base = base_name(name)
        if peft_name(name) in adapter:
            sources[name] = partial(_fitted, lm, name, partial(adapter.get, peft_name(name)), shapes[name], seed)
        elif is_adapter(name) and not adapter:
            sources[name] = partial(fresh_adapter, name, shapes[name], seed)
        elif base in stored:
            sources[name] = partial(_fitted, lm, name, stored[base], shapes[name], seed)
        elif is_adapter(name) or (config.model_path and not name.startswith("score.")):
            raise UserError(
                f"{config.lora.adapter_path if is_adapter(name) else config.model_path} has no weights for {name}. "
                "Check that it is whole and made for this architecture, and what model.model_config changes."
            )
        elif base in random.units:
            sources[name] = partial(random.draw, base)
    return sources


def _fitted(lm: HFModel, name: str, source: Source, shape: torch.Size, seed: int) -> Lazy:
    value = source()
    stored = tuple(value.shape if isinstance(value, Tensor) else value.get_shape())
    if stored == shape:
        return value
    owner = lm.get_submodule(name.rpartition(".")[0])
    if owner in (lm.get_input_embeddings(), lm.get_output_embeddings()) and stored[1:] == shape[1:] and stored < shape:
        return grown(value[:], shape[0], seed, name)
    raise UserError(
        f"{name} is stored with shape {list(stored)}, but the model needs {list(shape)}. "
        "Check that the weights belong to this config, and what model.model_config changes."
    )


def _stored_weights(plain: HFModel, path: str) -> dict[str, Source]:
    """By their names in memory."""
    ties, expected = tied_names(plain), plain.state_dict()
    found = dict(_converted(plain, open_weights(path)))
    for name, first in ties.items():
        if name in found and first in found and not torch.equal(found[name]()[:64], found[first]()[:64]):
            raise UserError(
                f"{path} stores {name} and {first} with different values, but its config ties them. "
                "Set model.model_config.tie_word_embeddings to false."
            )
        if name in found:
            found.setdefault(first, found.pop(name))
    if unused := [name for name in found if name not in expected and not name.endswith(_LEFTOVERS)]:
        log.warning(f"{path} has {len(unused)} tensor(s) that this model doesn't use, such as {unused[0]}.")
    return found


def _converted(plain: HFModel, stored: dict[str, Lazy]) -> Iterator[tuple[str, Source]]:
    """Apply transformers' own renaming and fusing, as of per-expert keys. This is its private API."""
    loading = core_model_loading
    rules = conversion_mapping.get_model_conversion_mapping(plain)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    expected = plain.state_dict()
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, plain.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if pattern is None or name not in expected:
            yield name, partial(stored.get, key)
        else:
            groups.setdefault(name, []).append((key, pattern))

    def convert(rule: Any, first: str, name: str) -> Lazy:
        converter = copy.deepcopy(rule)
        for key, pattern in groups[first]:
            converter.add_tensor(first, key, pattern, stored[key][...])
        try:
            value = converter.convert(first, model=plain, config=plain.config)[name]
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"Can't assemble {name} from the stored weights: {reason(error)}.") from None
        return value[0] if isinstance(value, list) else value

    for first, keys in groups.items():
        rule = next(rule for rule in converters if keys[0][1] in rule.source_patterns)
        for name in (first.replace(rule.target_patterns[0], target) for target in rule.target_patterns):
            yield name, partial(convert, rule, first, name)
