"""Hugging Face folders, from a run or a checkpoint: the merged model in its source's form, and any adapter.

In a job of several ranks, the first one writes. The others only help to gather the tensors.
"""

import dataclasses
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from isotrain.checkpoint.edges.assets import (
    ADAPTER_CONFIG,
    CARD,
    SOURCE,
    WEIGHTS_INDEX,
    Assets,
    Source,
    card,
    check_source,
    read_assets,
)
from isotrain.checkpoint.edges.config_files import CONFIG, stated_dtype, with_dtype
from isotrain.checkpoint.edges.files import flush, is_finite, move_into_place, remove, staging
from isotrain.checkpoint.edges.folder import note_export, read_record
from isotrain.checkpoint.edges.format import (
    ASSETS,
    STATE,
    Checkpoint,
    folder_name,
    list_checkpoints,
    newest_intact,
    read_checkpoint,
)
from isotrain.checkpoint.edges.layout import Layout, round_stochastically
from isotrain.checkpoint.edges.tensor_files import Entry, TensorFiles, place_in
from isotrain.checkpoint.shards import Tensors
from isotrain.common.errors import UserError, reason, refuse_url, writing
from isotrain.common.hub_models import files_that_may_leave, is_settings_file
from isotrain.common.seeds import derive_seed
from isotrain.configs.keys import build
from isotrain.configs.schema import Config, ModelConfig
from isotrain.modeling.edges.hf_config import is_classifier
from isotrain.modeling.edges.initialize import grow_embedding
from isotrain.modeling.edges.meta_model import (
    HFModel,
    build_meta_model,
    frozen_names,
    group_by_block,
    plain_copy,
    stored_tensors,
    tied_names,
)
from isotrain.modeling.edges.multimodal import is_within, other_parts, replace_prefix, with_towers
from isotrain.modeling.edges.names import ADAPTER, PEFT_PREFIX, ROWS, base_name, is_adapter, peft_name
from isotrain.modeling.edges.weights import is_leftover, open_weights, starting_weights
from isotrain.modeling.options.adapter_files import import_peft
from isotrain.modeling.options.lora import inject, merging_reader
from isotrain.modeling.options.quantize import unquantized_shapes
from isotrain.parallel.collectives import paced_gathering
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_EXPORT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Reader = Callable[[str], Tensor]  # returns a full tensor, given its name in the model


@dataclass
class Weights:
    """A model's full tensors. Those that training holds come from `read_held`, and the rest from the starting model.

    A checkpoint has no frozen weights, and those in memory may be rounded to bf16, or quantised.
    """

    lm: HFModel
    config: ModelConfig
    fingerprints: dict[str, str]  # of the run
    seed: int
    step: int
    held: Collection[str]
    read_held: Reader
    is_of_run: bool = False  # whether they are for the run's own folder
    _is_source_checked: bool = False

    def check_source(self) -> None:
        """That may read gigabytes, so it is done once."""
        if not self._is_source_checked:
            check_source(self.config, self.fingerprints["model"])
            self._is_source_checked = True

    def reader(self, names: Iterable[str]) -> Reader:
        frozen = [name for name in names if name not in self.held]
        loaders = {}
        if frozen:
            self.check_source()
            loaders = starting_weights(self.lm, self.config, frozen, self.seed)

        def read(name: str) -> Tensor:
            if name in self.held:
                return self.read_held(name)
            if name not in loaders:  # a random model's buffer keeps the value that it was built with
                return stored_tensors(self.lm)[name]
            tensor: Tensor = loaders[name]()[...]
            return tensor

        return read


def export_run(
    folder: Path, lm: HFModel, assets: Assets, config: Config, fingerprints: dict[str, str], step: int, world: World
) -> None:
    """Writes `model/`, and with LoRA `adapter/`, into a run's folder. Every rank calls this."""
    timeout_seconds = 60 * config.train.timeout_minutes
    with with_towers(lm), world.sync_errors(), paced_gathering(world, timeout_seconds) as gather:
        tensors = stored_tensors(lm)
        others = other_parts(lm)
        held = {name for name in tensors if not is_within(name, others)} - set(frozen_names(lm))
        weights = Weights(
            lm, config.model, fingerprints, config.train.seed, step, held, lambda name: gather(tensors[name]), True
        )
        if world.is_main:
            if config.model.lora.enable:
                export_adapter(folder / "adapter", weights, assets)
            # The run may have no checkpoint, so its work must not be lost for want of a part that it never used.
            export_model(folder / "model", weights, assets, config.train.checkpoint.export_dtype, may_leave_out=True)
        else:
            _help_to_gather(weights)
    log.info(f"Exported the model to {folder / 'model'}.")


def _help_to_gather(weights: Weights) -> None:
    """Reads the held tensors in the order in which the first rank does."""

    def read(name: str) -> Tensor:
        return weights.read_held(name) if name in weights.held else torch.empty(0)

    if weights.config.lora.enable:
        for name in _adapter_names(weights.lm, modules_to_save=[]).values():
            read(name)
    read_merged = merging_reader(weights.lm, read, computes=False)
    for block in _blocks(weights.lm, _names(weights.lm)):
        for name in block:
            read_merged(name)


def export_model(folder: Path, weights: Weights, assets: Assets, dtype_name: str, may_leave_out: bool) -> None:
    """Writes the model with its adapters merged in, under the source's keys and in its files.

    If the source has gone, the export fails, unless it `may_leave_out` the tensors that training never used.
    """
    lm = weights.lm
    source = Source.from_assets(assets)
    names = _names(lm)
    if source.headers and not weights.config.lora.adapter_path:  # a stored adapter may change a tower too
        others = other_parts(lm)
        names = [name for name in names if not is_within(name, others)]
    read_merged = merging_reader(lm, weights.reader(names), computes=True)
    blocks = _blocks(lm, names)

    new_dtype = _EXPORT_DTYPES.get(dtype_name)
    base_names = {base_name(name) for block in blocks for name in block}
    layout = Layout(plain_copy(lm), base_names, source, stated_dtype(assets[CONFIG]), new_dtype)
    if layout.carried and not _can_carry(layout.carried, weights, may_leave_out):
        layout.leave_out_carried()

    files = _small_files(assets, weights, "transformers")
    files.pop(ADAPTER_CONFIG, None)
    if new_dtype:
        files[CONFIG] = with_dtype(files[CONFIG], new_dtype)
    index = layout.index_file(assets.get(WEIGHTS_INDEX))
    if index:
        files[WEIGHTS_INDEX] = index

    would_round_back = _keys_that_would_round_back(layout, weights, source)
    with _new_folder(folder, files, weights.is_of_run) as partial:
        tensor_files = TensorFiles(partial, layout.entries, source.headers)
        for block in blocks:
            tensors = {base_name(name): read_merged(name).cpu() for name in block}
            first_keys: dict[int, str] = {}  # a tied tensor must round alike under each of its keys
            for key, tensor in layout.as_stored(tensors).items():
                seed = derive_seed(weights.seed, "rounding", first_keys.setdefault(id(tensor), key))
                if key in would_round_back and tensor.dtype == torch.float32 and is_finite(tensor):
                    tensor = round_stochastically(tensor, layout.entries[key].dtype, seed)
                _write_finite(tensor_files, key, tensor)
            del tensors, tensor  # before the next block is read
        _carry_tensors(tensor_files, layout.carried, weights)
        assert not tensor_files.places, f"{min(tensor_files.places)} was never written"


def _keys_that_would_round_back(layout: Layout, weights: Weights, source: Source) -> set[str]:
    """Where the export's type holds the source's values exactly, rounding to nearest would undo every small update.

    Only what the run itself rounded so, for each pass in bf16, is evaluated that way.
    """
    held = {name: tensor for name, tensor in layout.tensors.items() if name in weights.held}
    computed_in_bf16 = set() if source.compute_dtype == "float32" else layout.as_stored(held).keys() - layout.exact_keys
    keys = set()
    for key in layout.stored.keys() & layout.entries.keys():
        dtype = layout.entries[key].dtype
        holds_source = dtype == layout.stored[key].dtype or str(dtype).removeprefix("torch.") in source.narrow_dtypes
        if (dtype == torch.float16 or (dtype == torch.bfloat16 and key not in computed_in_bf16)) and holds_source:
            keys.add(key)
    return keys


def _small_files(assets: Assets, weights: Weights, library: str) -> Assets:
    """Chooses among the assets, which in a checkpoint of an earlier release are all that lay beside the source."""
    fields = Source.from_assets(assets).card
    files = files_that_may_leave(assets, assets.__getitem__)
    return files | {CARD: card(fields, library, weights.fingerprints["task"], weights.step)}


def _names(lm: HFModel) -> list[str]:
    return list(unquantized_shapes(lm, stored_tensors(lm)))


def _blocks(lm: HFModel, names: Iterable[str]) -> list[list[str]]:
    """The tensors go block by block, since transformers may fuse several tensors of one block on disk."""
    groups = group_by_block(lm, [name for name in names if not is_adapter(name)])
    towers: list[str] = []  # their layers are no blocks, and they are small
    others = other_parts(lm)
    blocks = []
    for prefix, block in sorted(groups.items()):
        if is_within(prefix, others):
            towers += block
        else:
            blocks.append(block)
    return [*blocks, towers] if towers else blocks


def _can_carry(keys: list[str], weights: Weights, may_leave_out: bool) -> bool:
    """Says whether the source still has these tensors. If not, it raises or warns."""
    try:
        weights.check_source()
    except UserError as error:
        needed = [key for key in keys if not is_leftover(key)]
        lacking = f"{len(keys)} tensor(s) that training never used, such as {min(needed or keys)}"
        if needed and not may_leave_out:
            raise UserError(f"{error} If it is lost, --without-source leaves out {lacking}.") from None
        log.warning(f"The export goes without {lacking}. {error}")
        return False
    return True


def _carry_tensors(tensor_files: TensorFiles, keys: list[str], weights: Weights) -> None:
    """Copies the source's tensors that training never held."""
    if not keys:
        return
    stored = open_weights(weights.config.source)
    for key in keys:
        entry = tensor_files.entries[key]
        tensor = stored[key][...]
        if tensor.shape != entry.shape:
            tensor = grow_embedding(tensor, entry.shape[0], weights.seed, key)
        if tensor.dtype == entry.dtype or not is_finite(tensor.float()):  # a stored mask may hold infinities
            tensor_files.write(key, tensor.to(entry.dtype))
        else:
            _write_finite(tensor_files, key, tensor)


def export_adapter(folder: Path, weights: Weights, assets: Assets) -> None:
    """Writes what was trained, in fp32, under the names that peft gives it on the source's class."""
    names = _adapter_names(weights.lm, json.loads(assets[ADAPTER_CONFIG])["modules_to_save"] or [])
    read = weights.reader(names.values())
    prefixes = Source.from_assets(assets).adapter_prefixes
    peft_prefixes = {PEFT_PREFIX + old: PEFT_PREFIX + new for old, new in prefixes.items()}
    names_by_key = {replace_prefix(peft_name(name), peft_prefixes): first for name, first in names.items()}
    entries = {}
    for key, name in names_by_key.items():
        entries[key] = Entry("adapter_model.safetensors", torch.float32, tuple(weights.lm.get_parameter(name).shape))

    files = {name: data for name, data in _small_files(assets, weights, "peft").items() if not is_settings_file(name)}
    with _new_folder(folder, files | {ADAPTER_CONFIG: assets[ADAPTER_CONFIG]}, weights.is_of_run) as partial:
        tensor_files = TensorFiles(partial, entries, {})
        for key, name in names_by_key.items():
            _write_finite(tensor_files, key, read(name))


def _adapter_names(lm: HFModel, modules_to_save: list[str]) -> dict[str, str]:
    """Returns the names of what an adapter holds, each with the name to read it by, which differs for a tied one."""
    ties = tied_names(lm)
    names = {}
    for name, parameter in lm.named_parameters(remove_duplicate=False):
        if name.endswith(ROWS):
            belongs = name not in ties  # peft ties them again
        elif is_adapter(name):
            belongs = f".{ADAPTER}." in name  # not the frozen twin that serves as a reference
        else:
            belongs = parameter.requires_grad or any(f"{module}." in name for module in modules_to_save)
        if belongs:
            names[name] = ties.get(name, name)
    return names


def _write_finite(tensor_files: TensorFiles, key: str, tensor: Tensor) -> None:
    tensor = tensor.to("cpu", tensor_files.entries[key].dtype)
    if not is_finite(tensor):
        raise UserError(f"{key} is not finite as {tensor.dtype}, so it was not exported. Try export_dtype fp32.")
    tensor_files.write(key, tensor)


@contextmanager
def _new_folder(folder: Path, files: Assets, is_of_run: bool) -> Iterator[Path]:
    """Gives a folder with `files` in it to fill. It then appears complete."""
    with writing(folder):
        partial = staging(folder)
        try:
            for name, content in files.items():
                place_in(partial, name).write_bytes(content)
            yield partial
            for path in [*partial.rglob("*"), partial]:
                flush(path)
            if is_of_run:
                note_export(partial)
            move_into_place(partial, folder)
        finally:
            remove(partial)


def export_checkpoint(
    folder: Path,
    out: Path,
    dtype: str | None,
    adapter_only: bool,
    model_path: str | None,
    trust_remote_code: bool,
    without_source: bool = False,
) -> None:
    """Exports the checkpoint in `folder`, or if that is a run's folder, its best or else its newest one."""
    refuse_url(folder, "The checkpoint", is_output=False)
    refuse_url(out, "The export's folder", is_output=True)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Name a new or empty folder.")
    if out.resolve() == Path.cwd():
        raise UserError("An export takes its folder's place, so that can't be the working directory. Name a new one.")
    checkpoint = _choose_checkpoint(folder)
    folder = checkpoint.folder
    config = _model_config(checkpoint, model_path, trust_remote_code)
    if adapter_only and not config.lora.enable:
        raise UserError(f"{folder} is not from a LoRA run, so --adapter doesn't apply.")

    assets = read_assets(folder / ASSETS)
    tensors = Tensors(folder)
    lm = _trained_model(folder / ASSETS, config, tensors)

    source = Source.from_assets(assets)
    if checkpoint.recipe["train.precision"] == "fp32":  # which earlier releases didn't note
        assets[SOURCE] = dataclasses.replace(source, compute_dtype="float32").to_bytes()
    if model_path and not (frozen_names(lm) or source.unused_keys):
        raise UserError(f"{folder} has no frozen weights, as a LoRA run has, so --model-path doesn't apply.")

    def read_held(name: str) -> Tensor:
        return tensors.read(f"model.{name}")

    held = {name for name in stored_tensors(lm) if f"model.{name}" in tensors.shapes}
    seed, step = checkpoint.recipe["train.seed"], checkpoint.state.step
    weights = Weights(lm, config, checkpoint.fingerprints, seed, step, held, read_held)
    if adapter_only:
        export_adapter(out, weights, assets)
    else:
        export_model(out, weights, assets, dtype or checkpoint.recipe["train.checkpoint.export_dtype"], without_source)
    log.info(f"Exported step {step} to {out}.")


def _choose_checkpoint(folder: Path) -> Checkpoint:
    world = World(0, 1, torch.device("cpu"))
    if (folder / STATE).exists():
        return read_checkpoint(folder, world)
    parent = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    newest, damaged = newest_intact(parent, world)
    if damaged and not newest:
        raise UserError(f"Every checkpoint in {folder} is damaged.")
    if newest is None:
        raise UserError(f"{folder} is not a checkpoint. Name a folder like output/checkpoints/global_step_500.")

    newest.state.take_evaluation(read_record(parent.absolute().parent))
    if not (newest.recipe.get("train.checkpoint.keep_best") and newest.state.best):
        newest.state.health.check(list_checkpoints(parent))
        return newest
    best_step = newest.state.best.step
    if best_step == 0:
        raise UserError(f"No step in {folder} beat the model that it began from. For the last, name {newest.folder}.")
    log.info(f"Step {best_step} is the run's best. To export another, name its checkpoint.")
    return newest if best_step == newest.state.step else read_checkpoint(parent / folder_name(best_step), world)


def _model_config(checkpoint: Checkpoint, model_path: str | None, trust_remote_code: bool) -> ModelConfig:
    """Returns the `model` section of the checkpoint's recipe, with what the command line changes."""
    # Whether to run a model's own code is for whoever exports to say, not for the checkpoint.
    if checkpoint.recipe["model.trust_remote_code"] and not trust_remote_code:
        raise UserError("This model runs its own Python code. If you trust the checkpoint, add --trust-remote-code.")
    changes: dict[str, Any] = {"model.trust_remote_code": trust_remote_code}
    if model_path:
        changes |= {"model.model_path": model_path, "model.revision": None}
    config: ModelConfig = build(ModelConfig, checkpoint.recipe | changes, "model.")
    return config


def _trained_model(assets_folder: Path, config: ModelConfig, tensors: Tensors) -> HFModel:
    """Builds the run's model on the meta device, with its adapters. What the checkpoint lacks is marked as frozen."""
    try:
        hf_config = AutoConfig.from_pretrained(assets_folder, trust_remote_code=config.trust_remote_code)
    except ValueError as error:
        raise UserError(
            f"Can't load the config in {assets_folder}: {reason(error)}. If the training script registered this "
            "architecture, register it in a script that then calls isotrain.tasks.cli.main with this command's words."
        ) from None
    scores = any(name.startswith("model.score.") for name in tensors.shapes)
    scores |= is_classifier(hf_config)  # if its head is frozen
    lm = build_meta_model(hf_config, config.trust_remote_code, scores)
    if config.lora.enable:
        peft = import_peft("A LoRA checkpoint")
        inject(lm, peft.LoraConfig.from_pretrained(str(assets_folder)), ADAPTER)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(f"model.{name}" in tensors.shapes)
    return lm
