"""A checkpoint to a Hugging Face folder, in one process."""

import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from isotrain.checkpoint.export import export_adapter, export_model
from isotrain.checkpoint.format import ASSETS, STATE, Tensors, list_checkpoints, read_checkpoint
from isotrain.configs.errors import UserError, import_extra
from isotrain.configs.keys import build
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.lora import ADAPTER, inject
from isotrain.modeling.meta_model import build_meta_model
from isotrain.modeling.weights import fingerprint_model, starting_weights
from isotrain.parallel.world import World

log = logging.getLogger(__name__)


def export_checkpoint(
    folder: Path, out: Path, dtype: str | None, adapter_only: bool, model_path: str | None, trust_remote_code: bool
) -> None:
    """`folder` is a checkpoint, or a run's folder for its newest one."""
    if inside := list_checkpoints(folder / "checkpoints") or list_checkpoints(folder):
        folder = inside[max(inside)]
    if not (folder / STATE).exists():
        raise UserError(f"{folder} is not a checkpoint. Name a folder like output/checkpoints/global_step_500.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Name a new or empty folder.")
    if out.resolve() == Path.cwd():
        raise UserError("An export takes its folder's place, so that can't be the working directory. Name a new one.")
    checkpoint = read_checkpoint(folder, World(0, 1, torch.device("cpu")))
    # Whether to run a model's own code is for whoever exports to say, not for the checkpoint.
    changes = {"model.trust_remote_code": trust_remote_code} | ({"model.model_path": model_path} if model_path else {})
    source: ModelConfig = build(ModelConfig, checkpoint.recipe | changes, "model.")
    if checkpoint.recipe["model.trust_remote_code"] and not trust_remote_code:
        raise UserError("This model runs its own Python code. If you trust the checkpoint, add --trust-remote-code.")
    if (adapter_only or model_path) and not source.lora.enable:
        raise UserError(f"{folder} is not from a LoRA run, so --adapter and --model-path don't apply.")

    assets = {str(x.relative_to(folder / ASSETS)): x.read_bytes() for x in (folder / ASSETS).rglob("*") if x.is_file()}
    hf_config = AutoConfig.from_pretrained(folder / ASSETS, trust_remote_code=trust_remote_code)
    lm = build_meta_model(hf_config, trust_remote_code, scores=checkpoint.fingerprints["task"] == "reward")
    tensors = Tensors(folder)
    if source.lora.enable:
        peft = import_extra("peft", "A LoRA checkpoint", "peft")
        inject(lm, peft.LoraConfig.from_pretrained(str(folder / ASSETS)), ADAPTER)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(f"model.{name}" in tensors.shapes)
    frozen = [name for name, parameter in lm.named_parameters() if not parameter.requires_grad]

    if adapter_only:
        export_adapter(out, lm, lambda name: tensors.read(f"model.{name}"), assets)
    else:
        base = {}
        if frozen:
            if fingerprint_model(source) != checkpoint.fingerprints["model"]:
                raise UserError(f"{source.source} is not the model that was adapted. Name that one in --model-path.")
            base = starting_weights(lm, source, frozen, checkpoint.recipe["train.seed"])

        def read(name: str) -> Tensor:
            return base[name]()[...] if name in base else tensors.read(f"model.{name}")

        export_model(
            out, lm, read, assets, dtype or checkpoint.recipe["train.checkpoint.export_dtype"], trust_remote_code
        )
    log.info(f"Exported step {checkpoint.state.step} to {out}.")
