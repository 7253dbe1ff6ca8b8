"""A transformers model on the meta device, where its parameters have shapes but no memory."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from isotrain.configs.errors import UserError, reason
from isotrain.modeling.hf_config import HFConfig

HFModel = Any  # transformers' models get most of their attributes at run time


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters go to the meta device, but buffers stay real: no checkpoint holds rotary tables."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def build_meta_model(hf_config: HFConfig, trust_remote_code: bool, scores: bool = False) -> HFModel:
    """The causal language model, or with `scores` the classifier, in fp32 on the meta device."""
    kind: Any = AutoModelForSequenceClassification if scores else AutoModelForCausalLM
    try:
        with meta_parameters():
            model = kind.from_config(copy.deepcopy(hf_config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError, AssertionError, TypeError) as error:
        what = "a reward model" if scores else "a causal language model"
        raise UserError(f"Can't build {hf_config.model_type} as {what}: {reason(error)}.") from None
    return model


def find_blocks(model: HFModel) -> list[nn.Module]:
    """The repeated layers, which are the units of sharding, recomputation and compilation."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(x.numel() for x in stack.parameters()), default=[]))


def units_of(model: HFModel, names: Iterable[str]) -> dict[str, str]:
    """For each tensor's name, the prefix of its block; or the name itself, outside the blocks."""
    paths = {module: path + "." for path, module in model.named_modules()}
    prefixes = [paths[block] for block in find_blocks(model)]
    return {name: next((prefix for prefix in prefixes if name.startswith(prefix)), name) for name in names}


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name; tied ones once."""
    parameters, persistent = dict(model.named_parameters()), model.state_dict().keys()
    return parameters | {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied parameter, with its first."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in names if name != first[id(parameter)]}


def allocate(model: nn.Module, device: torch.device, offload: bool = False) -> None:
    """Give meta parameters memory. `to_empty` alone would wipe the buffers and untie the weights."""
    buffers, ties = dict(model.named_buffers(remove_duplicate=False)), tied_names(model)
    model.to_empty(device="cpu" if offload else device)
    for name, buffer in buffers.items():
        assign(model, name, buffer.to(device))
    for name, first in ties.items():
        assign(model, name, model.get_parameter(first))


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
