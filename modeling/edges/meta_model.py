"""A transformers model on the meta device, where it has shapes but no memory: building it, and finding its parts."""

import copy
import itertools
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from isotrain.common.errors import UserError, reason
from isotrain.modeling.edges.hf_config import HFConfig, vocab_size
from isotrain.parallel.edges.tensors import never_cast

T = TypeVar("T")
HFModel = Any  # transformers' models get most of their attributes at run time

_WRAPPERS = re.compile(r"(?<![^.])(base_layer|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# In these, a fused kernel takes more of the mixer's weights, and peft refuses an adapter on `out_proj`.
_FUSED_MIXERS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")

ADAPTER = "default"  # the adapter that trains
PEFT_PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # peft's name, though they replace the layer's own
TEXT_MODEL = "language_model."  # in the names of a multimodal model


def build_meta_model(hf_config: HFConfig, trust_remote_code: bool, scores: bool = False) -> HFModel:
    """Builds the causal language model, or with `scores` the classifier, in fp32 on the meta device."""
    auto_class = AutoModelForSequenceClassification if scores else language_model_class(hf_config)
    if scores and not has_class(auto_class, hf_config):  # a multimodal model's text model may still have a classifier
        hf_config = copy.deepcopy(hf_config.get_text_config())
        hf_config.num_labels = 1
    try:
        with meta_parameters(), seeded(0):  # a buffer that the constructor draws must be the same on every rank
            lm = auto_class.from_config(
                copy.deepcopy(hf_config), dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except (ValueError, ImportError, AssertionError, TypeError, RuntimeError, ArithmeticError, MemoryError) as error:
        raise UserError(
            f"Can't build {hf_config.model_type} as a {'reward' if scores else 'causal language'} model: "
            f"{reason(error)}. Check its config.json, and what model.model_config changes."
        ) from None

    # FSDP refuses a parameter with no dimension, so on every layout a scalar has shape [1] until it is exported.
    for parameter in lm.parameters():
        if parameter.ndim == 0:
            parameter.data = parameter.data.reshape(1)
    if has_experts(lm):
        from isotrain.modeling.options.experts import hold_biases_as_buffers

        hold_biases_as_buffers(lm)
    return lm


def language_model_class(hf_config: HFConfig) -> Any:
    """Returns the auto class that generates text with this config. Some multimodal ones have no causal class."""
    if has_class(AutoModelForImageTextToText, hf_config) and not has_class(AutoModelForCausalLM, hf_config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def has_class(auto_class: Any, hf_config: HFConfig) -> bool:
    """Says whether an auto class has a model for this config. Its mapping is transformers' private API."""
    return type(hf_config) in auto_class._model_mapping or auto_class.__name__ in getattr(hf_config, "auto_map", ())


def plain_copy(lm: HFModel, real: Collection[type[nn.Module]] = ()) -> HFModel:
    """Builds the model again as transformers has it: with no adapters or shards, and with scalars as scalars.

    Its parameters are on the meta device, apart from those that modules of the classes `real` hold.
    """
    # This is transformers' private API. The auto classes would read a model's own code again, which its author may
    # have edited since the run began.
    with meta_parameters(except_in=real):
        return type(lm)._from_config(copy.deepcopy(lm.config), dtype=torch.float32)


def meta_parameters(except_in: Collection[type[nn.Module]] = ()) -> Any:
    """Within this context, new parameters go to the meta device, unless a module of the classes `except_in` holds them.

    Buffers stay real, since no checkpoint holds rotary tables.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or type(module) in except_in:
            return parameter
        parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        if type(module) in (nn.Linear, nn.Embedding):  # transformers then skips them: drawing on meta is slow
            vars(parameter)["_is_hf_initialized"] = True
        return parameter

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the host's generators, any of which a model's own code may draw from, and restores them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def set_precision(lm: HFModel, dtype: torch.dtype) -> None:
    """Prepares a meta model, which was built in fp32, to compute in `dtype`. Its buffers stay as they are.

    Frozen parameters are cast for good, since they have no small updates to lose. Whole numbers, and what the model
    needs in fp32, are marked so that nothing casts them.
    """
    # By this private list, `from_pretrained` keeps tensors in fp32 under bf16. `_keep_in_fp32_modules` is for fp16.
    globs = lm._keep_in_fp32_modules_strict if dtype != torch.float32 else None
    for name, parameter in lm.named_parameters():
        needs_fp32 = any(re.search(glob.replace("*", ".*"), base_name(name)) for glob in globs or ())
        if needs_fp32 or not parameter.is_floating_point():
            never_cast(owner_of(lm, name), name.rpartition(".")[2])
        elif not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def allocate(model: nn.Module, device: torch.device, offload: bool = False) -> None:
    """Gives meta parameters memory. `to_empty` alone would wipe the buffers and untie the weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    ties = tied_names(model)
    model.to_empty(device="cpu" if offload else device)
    for name, buffer in buffers.items():
        assign(model, name, buffer.to(device))
    for name, first in ties.items():
        assign(model, name, model.get_parameter(first))


# Its layers


def find_blocks(lm: HFModel) -> list[nn.Module]:
    """Returns the repeated layers, each of which is sharded, recomputed and compiled on its own."""
    stacks = [module for module in lm.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    largest = max(stacks, key=count_parameters, default=nn.ModuleList())
    return list(largest)


def outer_layers(lm: HFModel) -> dict[str, Any]:
    """Returns the embedding and then the head, by their paths."""
    paths = {module: path for path, module in lm.named_modules()}
    return {paths[layer]: layer for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if layer}


def vocabulary_layers(lm: HFModel) -> list[nn.Module]:
    """Returns the layers that have a row for each token: the embedding, the head, and any embedding for each layer."""
    others = [module for path, module in lm.named_modules() if path.endswith(".embed_tokens_per_layer")]
    return [*outer_layers(lm).values(), *(layer for layer in others if layer.num_embeddings == vocab_size(lm.config))]


def has_experts(lm: HFModel) -> bool:
    """Tells whether the model is a mixture of experts, by its config or by its modules."""
    if getattr(lm.config.get_text_config(), "num_experts_per_tok", None):
        return True
    return any(path.endswith(".experts") or "has_gate" in vars(module) for path, module in lm.named_modules())


def matrices(lm: HFModel) -> dict[str, bool]:
    """Returns the weights that multiply or embed, by name, each with whether it maps hidden states to hidden states.

    Norms and biases are not among them, whatever their shape, and nor are a recurrent layer's own tables.
    """
    found = {}
    for path, layer in lm.named_modules():
        kind = type(layer).__name__
        for name, parameter in layer.named_parameters(path, recurse=False):
            is_stack = "Experts" in kind and not name.endswith("bias")
            if parameter.ndim >= 2 and (is_stack or (name.endswith(".weight") and "Norm" not in kind)):
                is_dense = not isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d)
                found[name] = is_dense and not _is_router(layer, owner_of(lm, path))
    return found


def _is_router(layer: nn.Module, parent: nn.Module) -> bool:
    """A router lies beside the experts, and has a row for each."""
    experts = getattr(parent, "experts", None)
    count = len(experts) if isinstance(experts, nn.ModuleList) else getattr(experts, "num_experts", None)
    shape = getattr(getattr(layer, "weight", None), "shape", [])
    return "Router" in type(layer).__name__ or (len(shape) == 2 and shape[0] == count)


def bypassed_layers(lm: HFModel) -> list[str]:
    """Returns the linear layers whose weights a state-space mixer reads without calling them."""
    names = ("dt_proj", "x_proj", "out_proj") if lm.config.model_type in _FUSED_MIXERS else ("dt_proj",)
    mixers = {path: module for path, module in lm.named_modules() if hasattr(module, "A_log")}
    layers = {f"{path}.{name}": getattr(mixer, name, None) for path, mixer in mixers.items() for name in names}
    return [path for path, layer in layers.items() if isinstance(layer, nn.Linear)]


# Its tensors


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and the persistent buffers by name. A tied one appears once."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {**dict(model.named_parameters()), **buffers}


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
    first = {parameter: name for name, parameter in model.named_parameters()}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in names if first[parameter] != name}


def group_by_block(lm: HFModel, names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensors' names under their block's prefix. A tensor outside the blocks is a group under its own name."""
    paths = {module: path for path, module in lm.named_modules()}
    prefixes = {f"{paths[block]}." for block in find_blocks(lm)}
    groups: dict[str, list[str]] = {}
    for name in names:
        starts = itertools.accumulate(f"{part}." for part in name.split("."))
        group = next((prefix for prefix in starts if prefix in prefixes), name)
        groups.setdefault(group, []).append(name)
    return groups


def owner_of(model: nn.Module, name: str) -> nn.Module:
    """Returns the module that holds the tensor or module with this dotted name."""
    return model.get_submodule(name.rpartition(".")[0])


def assign(model: nn.Module, name: str, value: Tensor | nn.Module | None) -> None:
    """Replaces the parameter, buffer or module with this dotted name."""
    setattr(owner_of(model, name), name.rpartition(".")[2], value)


# What peft, torch's wrappers and multimodal models add to their names


def base_state_dict(state_dict: Mapping[str, T]) -> dict[str, T]:
    """Returns a wrapped model's state dict under the base model's names, without the adapters' own entries.

    It undoes what peft, FSDP, `torch.compile` and activation checkpointing add to names. Nothing is merged.
    """
    names = [name for name in state_dict if not is_adapter(name) and ".original_module." not in name]
    return {base_name(name): state_dict[name] for name in names}


def base_name(name: str) -> str:
    """Returns the name that a wrapped model's tensor has in the base model."""
    name = _WRAPPERS.sub("", name).removeprefix(PEFT_PREFIX)
    return re.sub(r"modules_to_save\.\w+\.", "", name)


def is_adapter(name: str) -> bool:
    return ".lora_" in name or ".token_adapter." in name


def peft_name(name: str) -> str:
    """Returns a parameter's key in an adapter's file."""
    return PEFT_PREFIX + re.sub(r"(\.lora_\w+)\.\w+\.", r"\1.", name)


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Says whether a module's or a tensor's dotted name is one of `paths`, or lies under one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def text_name(name: str) -> str:
    """Returns what a tensor or a module is called in the text model alone, given any name it has in the whole."""
    return name.replace(TEXT_MODEL, "", 1)


def keys_of_other_parts(keys: Collection[str]) -> set[str]:
    """Returns those of a file's keys that are outside its text model. A file of a text model alone has none."""
    if not any(TEXT_MODEL in key for key in keys):
        return set()
    return {key for key in keys if TEXT_MODEL not in key and not key.endswith(("lm_head.weight", "score.weight"))}
