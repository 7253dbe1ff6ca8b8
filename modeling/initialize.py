"""Random weights that are the same on any layout: each block is drawn whole, from a seed of its own."""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from isotrain.configs.errors import UserError
from isotrain.configs.seeds import derive_seed
from isotrain.modeling.meta_model import HFModel, assign, units_of


class RandomWeights:
    """Whole parameters, as the model itself would draw them. `skeleton` is a spare model on the meta device."""

    def __init__(self, meta_model: HFModel, seed: int) -> None:
        self.meta_model, self.seed = meta_model, seed
        self.parameters = dict(meta_model.named_parameters())
        self.units = units_of(meta_model, self.parameters)
        self.drawn: dict[str, nn.Parameter] = {}  # one unit at a time

    def draw(self, name: str) -> Tensor:
        if name not in self.drawn:
            unit = self.units[name]
            members = {other: meta for other, meta in self.parameters.items() if self.units[other] == unit}
            self.drawn = {other: nn.Parameter(torch.full(meta.shape, math.nan)) for other, meta in members.items()}
            for other, parameter in self.drawn.items():
                assign(self.meta_model, other, parameter)
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(derive_seed(self.seed, "weights", unit))
                _initialize(self.meta_model, self.meta_model, "", unit)
            for other, meta in members.items():
                assign(self.meta_model, other, meta)
        if self.drawn[name].isnan().any():
            raise UserError(f"transformers doesn't say how to initialise {name}. Start from model.model_path.")
        return self.drawn[name].detach()


def _initialize(model: HFModel, module: nn.Module, path: str, unit: str) -> None:
    """Children first, as transformers does, since a parent may redraw its children's weights."""
    model = module if isinstance(module, PreTrainedModel) else model
    for name, child in module.named_children():
        inner = f"{path}{name}."
        if inner.startswith(unit) or unit.startswith(inner):
            _initialize(model, child, inner, unit)
    model._init_weights(module)


def grown(embedding: Tensor, rows: int, seed: int, name: str) -> Tensor:
    """New rows start near the mean of the old, which leaves the old tokens' probabilities nearly as they were."""
    old = embedding.float()
    generator = torch.Generator().manual_seed(derive_seed(seed, "new rows", name))
    noise = torch.randn(rows - len(old), *old.shape[1:], generator=generator)
    return torch.cat([old, old.double().mean(0).float() + 0.1 * old[:4096].double().std(0).float() * noise])
