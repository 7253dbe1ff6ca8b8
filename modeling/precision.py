"""Which type each of a model's tensors is held in."""

import re

import torch

from isotrain.modeling.meta_model import HFModel, owner_of
from isotrain.parallel.casting import never_cast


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
