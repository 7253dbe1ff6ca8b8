"""What a layer is, which decides its type, and whether it gets weight decay, Muon, an adapter or 4 bits."""

import re

import torch
from torch import nn

from isotrain.modeling.edges.meta_model import HFModel, owner_of
from isotrain.parallel.edges.tensors import never_cast

# In these, a fused kernel takes more of the mixer's weights, and peft refuses an adapter on `out_proj`.
_FUSED_MIXERS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def matrices(lm: HFModel) -> dict[str, bool]:
    """Returns the weights that multiply or embed, by name, each with whether it maps hidden states to hidden states.

    Norms and biases are not among them, whatever their shape, and nor are a recurrent layer's own tables.
    """
    found = {}
    routers = find_routers(lm)
    for path, layer in lm.named_modules():
        for name, parameter in layer.named_parameters(path, recurse=False):
            is_stack = "Experts" in type(layer).__name__ and not name.endswith("bias")
            is_weight = name.endswith(".weight") and "Norm" not in type(layer).__name__
            if parameter.ndim >= 2 and (is_stack or is_weight):
                is_dense = not isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d)
                found[name] = is_dense and path not in routers
    return found


def find_routers(lm: HFModel) -> set[str]:
    """A router lies beside the experts, and has a row for each."""
    routers = set()
    for path, parent in lm.named_modules():
        experts = getattr(parent, "experts", None)
        count = len(experts) if isinstance(experts, nn.ModuleList) else getattr(experts, "num_experts", None)
        for name, layer in parent.named_children():
            shape = getattr(getattr(layer, "weight", None), "shape", [])
            if "Router" in type(layer).__name__ or (len(shape) == 2 and shape[0] == count):
                routers.add(f"{path}.{name}")
    return routers


def bypassed_layers(lm: HFModel) -> list[str]:
    """Returns the linear layers whose weights a state-space mixer reads without calling them."""
    names = ("dt_proj", "x_proj", "out_proj") if lm.config.model_type in _FUSED_MIXERS else ("dt_proj",)
    mixers = {path: module for path, module in lm.named_modules() if hasattr(module, "A_log")}
    layers = {f"{path}.{name}": getattr(mixer, name, None) for path, mixer in mixers.items() for name in names}
    return [path for path, layer in layers.items() if isinstance(layer, nn.Linear)]


def set_precision(lm: HFModel, dtype: torch.dtype) -> None:
    """Prepares a meta model, which was built in fp32, to compute in `dtype`. Its buffers stay as they are.

    Frozen parameters are cast for good, since they have no small updates to lose. Whole numbers, and what the model
    needs in fp32, are marked so that nothing casts them.
    """
    patterns = _fp32_patterns(lm) if dtype != torch.float32 else []
    for name, parameter in lm.named_parameters():
        plain_name = name.replace(".base_layer.", ".")  # peft puts this into the name of an adapted weight
        needs_fp32 = any(re.search(pattern, plain_name) for pattern in patterns)
        if needs_fp32 or not parameter.is_floating_point():
            never_cast(owner_of(lm, name), name.rpartition(".")[2])
        elif not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _fp32_patterns(lm: HFModel) -> list[str]:
    """Returns the patterns by which `from_pretrained` keeps tensors in fp32 under bf16. They are its private API.

    A model's other list, `_keep_in_fp32_modules`, guards against fp16's small range, and doesn't apply to bf16.
    """
    return [glob.replace("*", ".*") for glob in lm._keep_in_fp32_modules_strict or ()]
