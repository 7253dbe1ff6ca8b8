"""A transformers model on the meta device, where its parameters have shapes but no memory."""

import copy
import itertools
import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from isotrain.common.errors import UserError, reason
from isotrain.modeling.edges.hf_config import HFConfig, vocab_size

HFModel = Any  # transformers' models get most of their attributes at run time


@contextmanager
def meta_parameters(except_in: Collection[type[nn.Module]] = ()) -> Iterator[None]:
    """Moves new parameters to the meta device, apart from those that modules of the classes `except_in` hold.

    Buffers stay real, since no checkpoint holds rotary tables.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or type(module) in except_in:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the host's generators, any of which a model's own code may draw from, and restores them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def language_model_class(hf_config: HFConfig) -> Any:
    """Returns the auto class that generates text with this config. Some multimodal ones have no causal class."""
    if has_class(AutoModelForImageTextToText, hf_config) and not has_class(AutoModelForCausalLM, hf_config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def has_class(auto_class: Any, hf_config: HFConfig) -> bool:
    """Says whether an auto class has a model for this config. Its mapping is transformers' private API."""
    return type(hf_config) in auto_class._model_mapping or auto_class.__name__ in getattr(hf_config, "auto_map", ())


def build_meta_model(hf_config: HFConfig, trust_remote_code: bool, scores: bool = False) -> HFModel:
    """Builds the causal language model, or with `scores` the classifier, in fp32 on the meta device."""
    auto_class = language_model_class(hf_config)
    description = "a causal language model"
    if scores:
        auto_class = AutoModelForSequenceClassification
        description = "a reward model"
        if not has_class(auto_class, hf_config):  # a multimodal model's text model may still have a classifier
            hf_config = copy.deepcopy(hf_config.get_text_config())
            hf_config.num_labels = 1
    try:
        with meta_parameters(), seeded(0):  # a buffer that the constructor draws must be the same on every rank
            model = auto_class.from_config(
                copy.deepcopy(hf_config), dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except (ValueError, ImportError, AssertionError, TypeError, RuntimeError, ArithmeticError, MemoryError) as error:
        raise UserError(
            f"Can't build {hf_config.model_type} as {description}: {reason(error)}. "
            "Check its config.json, and what model.model_config changes."
        ) from None

    # FSDP refuses a parameter with no dimension, so on every layout a scalar has shape [1] until it is exported.
    for parameter in model.parameters():
        if parameter.ndim == 0:
            parameter.data = parameter.data.reshape(1)
    if has_experts(model):
        from isotrain.modeling.options.experts import hold_biases_as_buffers

        hold_biases_as_buffers(model)
    return model


def plain_copy(model: HFModel, real: Collection[type[nn.Module]] = ()) -> HFModel:
    """Builds the model again as transformers has it: with no adapters or shards, and with scalars as scalars.

    Its parameters are on the meta device, apart from those that modules of the classes `real` hold.
    """
    # This is transformers' private API. The auto classes would read a model's own code again, which its author may
    # have edited since the run began.
    with meta_parameters(except_in=real):
        return type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)


def find_blocks(model: HFModel) -> list[nn.Module]:
    """Returns the repeated layers, each of which is sharded, recomputed and compiled on its own."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    largest = max(stacks, key=count_parameters, default=nn.ModuleList())
    return list(largest)


def has_experts(lm: HFModel) -> bool:
    """Tells whether the model is a mixture of experts, by its config or by its modules."""
    if getattr(lm.config.get_text_config(), "num_experts_per_tok", None):
        return True
    return any(path.endswith(".experts") or "has_gate" in vars(module) for path, module in lm.named_modules())


def outer_layers(lm: HFModel) -> dict[str, Any]:
    """Returns the embedding and then the head, by their paths."""
    paths = {module: path for path, module in lm.named_modules()}
    return {paths[layer]: layer for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if layer}


def vocabulary_layers(model: HFModel) -> list[nn.Module]:
    """Returns the layers that have a row for each token: the embedding, the head, and any embedding for each layer."""
    layers = list(outer_layers(model).values())
    for path, module in model.named_modules():
        if path.endswith(".embed_tokens_per_layer") and module.num_embeddings == vocab_size(model.config):
            layers.append(module)
    return layers


def group_by_block(model: HFModel, names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensors' names under their block's prefix. A tensor outside the blocks is a group under its own name."""
    paths = {module: path for path, module in model.named_modules()}
    prefixes = {f"{paths[block]}." for block in find_blocks(model)}
    groups: dict[str, list[str]] = {}
    for name in names:
        starts = itertools.accumulate(f"{part}." for part in name.split("."))
        group = next((prefix for prefix in starts if prefix in prefixes), name)
        groups.setdefault(group, []).append(name)
    return groups


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and the persistent buffers by name. A tied one appears once."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    persistent = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in persistent:
            tensors[name] = buffer
    return tensors


def unquantized_shapes(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    """Returns the shapes that the module's named tensors had before it was quantised, when there were no scales."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for path, layer in module.named_modules():
        if isinstance(shape := getattr(layer, "unquantized_shape", None), torch.Size):
            shapes[f"{path}.weight"] = shape
            del shapes[f"{path}.scales"]
    return shapes


def count_parameters(module: nn.Module) -> int:
    return sum(shape.numel() for shape in unquantized_shapes(module, dict(module.named_parameters())).values())


def tied_names(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a tied parameter to its first name."""
    first_names: dict[int, str] = {}
    ties = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name:
            ties[name] = first
    return ties


def allocate(model: nn.Module, device: torch.device, offload: bool = False) -> None:
    """Gives meta parameters memory. `to_empty` alone would wipe the buffers and untie the weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    ties = tied_names(model)
    model.to_empty(device="cpu" if offload else device)
    for name, buffer in buffers.items():
        assign(model, name, buffer.to(device))
    for name, first in ties.items():
        assign(model, name, model.get_parameter(first))


def owner_of(model: nn.Module, name: str) -> nn.Module:
    """Returns the module that holds the tensor with this dotted name."""
    return model.get_submodule(name.rpartition(".")[0])


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces the parameter or buffer with this dotted name."""
    setattr(owner_of(model, name), name.rpartition(".")[2], tensor)
