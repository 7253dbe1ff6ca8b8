"""Hugging Face folders: the merged model, and with LoRA the adapter. One output shard is in memory at a time.

In a job of several ranks, the first one writes. The others pass no folder, and only help to gather the tensors.
"""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import core_model_loading

from isotrain.checkpoint.assets import Assets
from isotrain.checkpoint.assets import stop_ids_of as stop_ids_of  # the released name
from isotrain.checkpoint.files import is_finite, publish, remove, staging
from isotrain.configs.errors import UserError, writing
from isotrain.configs.schema import Config, ModelConfig
from isotrain.modeling.lora import ADAPTER, base_name, is_adapter, merging_reader, peft_name
from isotrain.modeling.meta_model import HFModel, frozen_names, group_by_block, plain_copy, stored_tensors, tied_names
from isotrain.modeling.weights import starting_weights
from isotrain.parallel.gathering import paced_gathering
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

SHARD_BYTES = 2 * 2**30
_EXPORT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Reader = Callable[[str], Tensor]  # returns a full tensor, given its name in the model


def export_run(folder: Path, lm: HFModel, assets: Assets, config: Config, world: World) -> None:
    """Writes `model/`, and with LoRA `adapter/`, into a run's folder. Every rank calls this."""
    model_folder = adapter_folder = None
    if world.is_main:
        model_folder = folder / "model"
        adapter_folder = folder / "adapter"
    tensors = stored_tensors(lm)

    def read_trained(name: str) -> Tensor:
        return gather(tensors[name])

    with world.sync_errors():
        read = with_frozen_weights(read_trained, lm, config.model, config.train.seed)
    with world.sync_errors(), paced_gathering(world, 60 * config.train.timeout_minutes) as gather:
        if config.model.lora.enable:
            export_adapter(adapter_folder, lm, read, assets)
        export_model(model_folder, lm, read, assets, config.train.checkpoint.export_dtype)
    log.info(f"Exported the model to {folder / 'model'}.")


def with_frozen_weights(read_trained: Reader, lm: HFModel, config: ModelConfig, seed: int) -> Reader:
    """Returns a reader that takes frozen weights from the starting model, and the rest from `read_trained`.

    A checkpoint holds no frozen weights, and those in memory may be rounded to bf16.
    """
    frozen = frozen_names(lm)
    if not frozen:
        return read_trained
    loaders = starting_weights(lm, config, frozen, seed)

    def read(name: str) -> Tensor:
        if name not in loaders:
            return read_trained(name)
        tensor: Tensor = loaders[name]()[...]
        return tensor

    return read


def export_model(folder: Path | None, lm: HFModel, read: Reader, assets: Assets, dtype_name: str) -> None:
    """Writes the model with its adapters merged in, under the keys and shapes that transformers stores."""
    read_merged = merging_reader(lm, read, computes=folder is not None)
    # The tensors go block by block, since transformers may fuse several tensors of one block on disk.
    names = [name for name in stored_tensors(lm) if not is_adapter(name)]
    blocks = [block for _, block in sorted(group_by_block(lm, names).items())]
    if folder is None:
        for block in blocks:
            for name in block:
                read_merged(name)
        return

    stored_config = json.loads(assets["config.json"])
    dtype = _EXPORT_DTYPES.get(dtype_name) or getattr(torch, stored_config["dtype"])
    files = _without(assets, "adapter_config.json")
    files["config.json"] = _config_file(stored_config, dtype)
    plain = plain_copy(lm)
    parameters = dict(plain.named_parameters(remove_duplicate=False))

    def read_block(block: list[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in block:
            tensor = read_merged(name)
            key = base_name(name)
            if key in parameters:
                tensors[key] = tensor.to("cpu", dtype).reshape(parameters[key].shape)  # a scalar loses its dimension
            else:
                tensors[key] = tensor.cpu()  # a buffer keeps its dtype
        return _as_stored(plain, tensors)

    _write_folder(folder, "model", map(read_block, blocks), files, SHARD_BYTES)


def export_adapter(folder: Path | None, lm: HFModel, read: Reader, assets: Assets) -> None:
    """Writes what was trained, in fp32, under peft's names."""
    names = []
    for name, parameter in lm.named_parameters(remove_duplicate=False):
        if is_adapter(name):
            if f".{ADAPTER}." in name:  # not the frozen twin that serves as a reference
                names.append(name)
        elif parameter.requires_grad:
            names.append(name)
    ties = tied_names(lm)

    def read_entry(name: str) -> dict[str, Tensor]:
        tensor = read(ties.get(name, name))
        return {peft_name(name): tensor.to("cpu", copy=True)}  # safetensors refuses tensors that share memory

    if folder is None:
        for name in names:
            read_entry(name)
        return
    files = _without(assets, "config.json", "generation_config.json")
    _write_folder(folder, "adapter_model", map(read_entry, names), files, shard_bytes=None)


def _without(assets: Assets, *names: str) -> Assets:
    return {name: content for name, content in assets.items() if name not in names}


def _config_file(stored_config: dict[str, object], dtype: torch.dtype) -> bytes:
    """Returns config.json with the export's dtype, which the configs of a model's parts repeat."""
    dtype_name = str(dtype).removeprefix("torch.")
    stored_config["dtype"] = dtype_name
    for part in stored_config.values():
        if isinstance(part, dict) and part.get("dtype"):
            part["dtype"] = dtype_name
    return (json.dumps(stored_config, indent=2) + "\n").encode()


def _as_stored(plain: HFModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes transformers' renaming and fusing, which gives the hub's keys. This is its private API."""
    stored = {}
    for key, tensor in core_model_loading.revert_weight_conversion(plain, tensors).items():
        is_view = not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes()
        if is_view:  # safetensors can't save one
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        stored[key] = tensor
    return stored


def _write_folder(
    folder: Path, stem: str, groups: Iterator[dict[str, Tensor]], files: Assets, shard_bytes: int | None
) -> None:
    """Writes the tensors and the files. The folder appears complete, in the place of any earlier one."""
    with writing(folder):
        partial = staging(folder)
        try:
            _write_tensors(partial, stem, groups, shard_bytes)
            for name, content in files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            publish(partial, folder)
        finally:
            remove(partial)


def _write_tensors(folder: Path, stem: str, groups: Iterator[dict[str, Tensor]], shard_bytes: int | None) -> None:
    """Writes one safetensors file, or several with an index. They get their names once their count is known."""
    keys_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(groups, shard_bytes):
        try:
            save_file(shard, folder / str(len(keys_by_shard)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        keys_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # frees its memory before the next one fills

    count = len(keys_by_shard)
    weight_map = {}
    for number, keys in enumerate(keys_by_shard):
        name = f"{stem}.safetensors"
        if count > 1:
            name = f"{stem}-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / name)
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        weight_map.update(dict.fromkeys(keys, name))
    if count > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(groups: Iterator[dict[str, Tensor]], shard_bytes: int | None) -> Iterator[dict[str, Tensor]]:
    """Regroups the tensors into shards of at most `shard_bytes`. A larger tensor gets a shard of its own."""
    shard: dict[str, Tensor] = {}
    held_bytes = 0
    for group in groups:
        for key, tensor in group.items():
            if not is_finite(tensor):
                raise UserError(
                    f"{key} is not finite as {tensor.dtype}, so it was not exported. Try export_dtype fp32."
                )
            if shard and shard_bytes and held_bytes + tensor.nbytes > shard_bytes:
                yield shard
                shard = {}
                held_bytes = 0
            shard[key] = tensor
            held_bytes += tensor.nbytes
    yield shard
