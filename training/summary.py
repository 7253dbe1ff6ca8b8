"""The summary that a run prints before its first step."""

import logging
import math

import torch

from isotrain.checkpoint.run import Run
from isotrain.configs.schema import Config
from isotrain.data.corpus import Corpus
from isotrain.modeling.model import Model
from isotrain.modeling.quantize import count_parameters
from isotrain.training.loader import StepBatch
from isotrain.training.schedule import expected_steps

log = logging.getLogger(__name__)


def log_summary(run: Run, model: Model, corpus: Corpus, first_step: StepBatch | None) -> None:
    """`first_step` is None if there is nothing to train."""
    config = run.config
    lines = {
        "Model": _describe_model(config, model),
        "Parameters": _describe_parameters(config, model),
        "Device": _describe_device(model),
        "Layout": _describe_layout(config, model),
        "Attention": model.path.describe_attention(),
        "Data": _describe_data(corpus),
    }
    if first_step:
        lines["Steps"] = _describe_steps(run, first_step)
    lines["Folder"] = str(run.folder)
    log.info("\n".join(["", *(f"  {name + ':':>11} {text}" for name, text in lines.items()), ""]))


def _describe_model(config: Config, model: Model) -> str:
    text = f"{config.model.source} ({type(model.lm).__name__})"
    if not config.model.model_path:
        text += ", from random weights"
    return text


def _describe_parameters(config: Config, model: Model) -> str:
    total = count_parameters(model.lm)
    trained = sum(parameter.numel() for parameter in model.lm.parameters() if parameter.requires_grad)
    if trained == total:
        return f"{total:,}, all of which train"
    text = f"{total:,}, of which {trained:,} train ({trained / total:.2%})"
    if config.model.lora.quantize:
        return f"{text}; LoRA on a base in {config.model.lora.quantize}"
    if config.model.lora.enable:
        return f"{text}; LoRA"
    return text


def _describe_device(model: Model) -> str:
    name = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    precision = "fp32" if model.dtype == torch.float32 else "bf16, with fp32 updates"
    return f"{model.world.size} x {name}, in {precision}"


def _describe_layout(config: Config, model: Model) -> str:
    train, mesh = config.train, model.mesh
    fsdp = train.accelerator.fsdp_config
    sharding = "ZeRO-3" if fsdp.reshard_after_forward else "ZeRO-2"
    if mesh.world.size == 1:
        parts = ["one rank"]
    elif mesh.dp_replicate == mesh.world.size:
        parts = ["DDP"]
    elif mesh.dp_replicate > 1:
        parts = [f"HSDP with {mesh.dp_replicate} replicas in {sharding}"]
    else:
        parts = [f"FSDP2 in {sharding}"]
    if mesh.sequence_size > 1:
        parts.append(f"Ulysses over {mesh.sequence_size}")
    if mesh.ep_size > 1:
        parts.append(f"experts over {mesh.ep_size}")
    if fsdp.offload:
        parts.append("offload")
    if train.gradient_checkpointing.enable:
        parts.append("recomputation")
    parts.append(f"micro-batches of {train.micro_batch_size}")
    if train.bitwise:
        parts.append("bitwise")
    return ", ".join(parts)


def _describe_data(corpus: Corpus) -> str:
    parts = [corpus.describe_format()]
    if corpus.trains_on_chats and corpus.text_tokenizer.template_choice:
        parts.append(f"template {corpus.text_tokenizer.template_choice}")
    elif corpus.trains_on_chats:
        parts.append("the tokenizer's template")
    if corpus.hold_outs:
        parts.append(corpus.describe_hold_out())
    return "; ".join(parts)


def _describe_steps(run: Run, step: StepBatch) -> str:
    train = run.config.train
    steps = expected_steps(run.state, train, step)
    if math.isinf(steps):
        length = f"for {train.epochs:g} epoch(s)"
    elif steps == train.max_steps:
        length = f"{steps:,}"
    else:
        length = f"about {steps:,}"
    if run.state.step:
        length += f" ({run.state.step:,} are done)"
    return f"{length}, of about {step.totals['tokens']:,} tokens in {train.global_batch_size:,} rows each"
