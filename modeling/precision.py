"""Which type each of a model's tensors is held in."""

import torch

from isotrain.modeling.meta_model import HFModel


def set_precision(lm: HFModel, dtype: torch.dtype) -> None:
    """Casts the frozen parameters of a meta model. They have no small updates to lose, so they need no fp32."""
    for parameter in lm.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
