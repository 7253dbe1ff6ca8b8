"""`isotrain export` turns a checkpoint into a Hugging Face folder, in one process."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from isotrain.checkpoint.assets import read_assets
from isotrain.checkpoint.export import Weights, export_adapter, export_model
from isotrain.checkpoint.folder import read_record
from isotrain.checkpoint.format import (
    ASSETS,
    STATE,
    Checkpoint,
    folder_name,
    list_checkpoints,
    newest_intact,
    read_checkpoint,
)
from isotrain.checkpoint.shards import Tensors
from isotrain.checkpoint.source import SOURCE, Source
from isotrain.configs.errors import UserError, reason
from isotrain.configs.keys import build
from isotrain.configs.paths import refuse_url
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.hf_config import is_classifier
from isotrain.modeling.lora import ADAPTER, inject
from isotrain.modeling.lora_libraries import import_peft
from isotrain.modeling.meta_model import HFModel, build_meta_model, frozen_names, stored_tensors
from isotrain.parallel.world import World

log = logging.getLogger(__name__)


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
