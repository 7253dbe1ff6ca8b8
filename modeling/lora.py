"""LoRA through peft. The layers are peft's, put into the plain model in place; names, seeds and merging are here."""

import copy
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from isotrain.configs.errors import UserError, import_extra, reason
from isotrain.configs.loader import locate
from isotrain.configs.schema import LoraConfig
from isotrain.configs.seeds import derive_seed
from isotrain.modeling.meta_model import HFModel, meta_parameters

T = TypeVar("T")

log = logging.getLogger(__name__)

ADAPTER, _STARTING_ADAPTER = "default", "start"
_FACTORS = ("lora_A", "lora_B")
_WRAPPERS = re.compile(r"(?<![^.])(base_layer|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_VARIANTS = ("use_dora", "lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, change the base weights


def base_state_dict(state_dict: Mapping[str, T]) -> dict[str, T]:
    """A wrapped model's state dict under the base model's names, without the adapters' own entries.

    It undoes what peft, FSDP, `torch.compile` and activation checkpointing add to names. Nothing is merged.
    """
    kept = {
        name: value for name, value in state_dict.items() if not is_adapter(name) and ".original_module." not in name
    }
    return {base_name(name): value for name, value in kept.items()}


def base_name(name: str) -> str:
    return re.sub(r"modules_to_save\.\w+\.", "", _WRAPPERS.sub("", name).removeprefix("base_model.model."))


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def peft_name(name: str) -> str:
    """A parameter's key in an adapter's file."""
    return "base_model.model." + re.sub(r"(\.lora_\w+)\.\w+\.", r"\1.", name)


def add_lora(lm: HFModel, config: LoraConfig, trains_embeddings: bool) -> None:
    peft = import_extra("peft", "model.lora.enable", "peft")
    if config.adapter_path:
        settings = _load_settings(peft, config.adapter_path)
        settings.lora_dropout, settings.inference_mode, settings.init_lora_weights = config.dropout, False, True
    else:
        targets = config.target_modules[0] if config.target_modules == ["all-linear"] else config.target_modules
        settings = peft.LoraConfig(
            r=config.rank, lora_alpha=config.alpha, lora_dropout=config.dropout, target_modules=targets
        )
        _check_targets(lm, config.target_modules)
        # Some routers pass for linear layers, but return more than a product.
        routers = [name for name, x in lm.named_modules() if isinstance(x, nn.Linear) and "Router" in type(x).__name__]
        settings.exclude_modules = routers or None
    settings.task_type = "SEQ_CLS" if hasattr(lm, "score") else "CAUSAL_LM"
    inject(lm, settings, ADAPTER)
    if hasattr(lm, "score"):
        lm.score.requires_grad_(True)
    # What the starting adapter holds in full goes on training, and so is in the new one too.
    held = _stored_keys(config.adapter_path) if config.adapter_path else set()
    for name, parameter in lm.named_parameters(remove_duplicate=False):
        if peft_name(name) in held:
            parameter.requires_grad_(True)
    if trains_embeddings:
        log.info("The vocabulary has new tokens, so the embedding and the output layer train along with the adapters.")
        for layer in filter(None, (lm.get_input_embeddings(), lm.get_output_embeddings())):
            layer.requires_grad_(True)


def keep_starting_adapter(lm: HFModel, dtype: torch.dtype) -> None:
    """Add a frozen twin of the adapter, which loads from the same file."""
    trains = {name for name, parameter in lm.named_parameters() if parameter.requires_grad}
    inject(lm, copy.deepcopy(lm.peft_config[ADAPTER]), _STARTING_ADAPTER)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(name in trains)
        if name not in trains:
            parameter.data = parameter.data.to(dtype)
    _activate(lm, [ADAPTER])


@contextmanager
def as_it_started(lm: HFModel) -> Iterator[None]:
    """Run with the starting adapter, or with none if training began with a fresh one."""
    _activate(lm, [_STARTING_ADAPTER])  # a layer passes over an adapter that it doesn't have
    try:
        yield
    finally:
        _activate(lm, [ADAPTER])


def _activate(lm: HFModel, adapters: list[str]) -> None:
    """Through peft's private field, since its public switches also change `requires_grad` under FSDP's feet."""
    for layer in lm.modules():
        if hasattr(layer, "lora_A"):
            layer._active_adapter = adapters


def inject(lm: HFModel, settings: Any, name: str) -> None:
    peft = import_extra("peft", "model.lora.enable", "peft")
    settings.modules_to_save = None  # what trains in full is a plain parameter here, not a copy in a wrapper
    try:
        with meta_parameters(), warnings.catch_warnings(action="ignore"):  # about settings that peft mends itself
            peft.inject_adapter_in_model(settings, lm, name)
    except ValueError as error:
        if "lora_dropout" in str(error):
            raise UserError("peft has no dropout for adapters on experts: set model.lora.dropout to 0.") from None
        raise UserError(f"model.lora.target_modules: {reason(error)}. Name linear layers, or all-linear.") from None
    if any(hasattr(layer, "lora_A") for layer in (lm.get_input_embeddings(), lm.get_output_embeddings())):
        raise UserError("LoRA can't adapt the embedding or the output layer. Take it out of the target modules.")


def _check_targets(lm: HFModel, targets: list[str]) -> None:
    """peft passes over a misspelt name as long as another one matches."""
    names = [name for name, _ in (*lm.named_modules(), *lm.named_parameters())]
    if any(name.endswith("experts.gate_up_proj") for name in names):
        names += ["gate_proj", "up_proj", "w1", "w2", "w3"]  # the names on disk, which peft translates
    for target in targets if targets != ["all-linear"] else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            linear = {name.rpartition(".")[2] for name, x in lm.base_model.named_modules() if isinstance(x, nn.Linear)}
            raise UserError(
                f"model.lora.target_modules: the model has no {target}. It has {', '.join(sorted(linear))}."
            )


def _load_settings(peft: Any, path: str) -> Any:
    try:
        settings = peft.PeftConfig.from_pretrained(locate(path))
    except (ValueError, OSError, TypeError) as error:
        raise UserError(f"model.lora.adapter_path: {reason(error)}. Name an adapter's folder.") from None
    variants = [name for name in _VARIANTS if getattr(settings, name, None)]
    variants += [
        f"modules_to_save {name}" for name in settings.modules_to_save or () if name not in ("score", "classifier")
    ]
    start = getattr(settings, "init_lora_weights", True)
    variants += [] if start in _PLAIN_STARTS else [f"init_lora_weights {start}"]
    variants += ["bias"] if getattr(settings, "bias", "none") != "none" else []
    if not isinstance(settings, peft.LoraConfig) or variants:
        raise UserError(
            f"model.lora.adapter_path: {path} is not plain LoRA ({', '.join(variants) or settings.peft_type}). "
            "Merge it into its base model, and name that in model.model_path."
        )
    return settings


def _stored_keys(path: str) -> set[str]:
    """A file that can't be read is reported when the weights load."""
    with suppress(OSError, SafetensorError):
        return set(safe_open(cached_file(locate(path), "adapter_model.safetensors"), "pt").keys())
    return set()


def fresh_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's default start: A uniform, as a linear layer is, and B zero."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merger(lm: HFModel, read: Callable[[str], Tensor], computes: bool) -> Callable[[str], Tensor]:
    """From a reader of whole tensors, make one that adds each weight's adapter to it.

    Ranks that only help to gather make the same reads, but need not compute.
    """
    layers = {
        base_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}"): (path, layer)
        for path, layer in lm.named_modules()
        if ADAPTER in getattr(layer, "lora_A", ())
    }

    def read_merged(name: str) -> Tensor:
        weight = read(name)
        if base_name(name) not in layers:
            return weight
        path, layer = layers[base_name(name)]
        values = [(getattr(layer, x)[ADAPTER], "weight", read(f"{path}.{x}.{ADAPTER}.weight")) for x in _FACTORS]
        if not computes:
            return weight
        weight = weight.to(values[0][2].device, torch.float32)
        with _holding([(layer.get_base_layer(), name.rpartition(".")[2], weight), *values]):
            delta: Tensor = layer.get_delta_weight(ADAPTER)
        return weight + delta

    return read_merged


@contextmanager
def _holding(values: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """Put whole tensors in the place of sharded or meta parameters for a moment."""
    before = [getattr(module, name) for module, name, _ in values]
    for module, name, value in values:
        setattr(module, name, nn.Parameter(value, requires_grad=False))
    try:
        yield
    finally:
        for (module, name, _), parameter in zip(values, before, strict=True):
            setattr(module, name, parameter)
