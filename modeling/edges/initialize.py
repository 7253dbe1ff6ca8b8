"""Random weights that are the same on any layout: each block is drawn in full, from a seed of its own."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from transformers import PreTrainedModel

from isotrain.common.errors import UserError
from isotrain.common.seeds import derive_seed
from isotrain.modeling.edges.meta_model import HFModel, assign, group_by_block, owner_of, plain_copy, seeded


class RandomWeights:
    """Draws full parameters as the model itself would. `meta_model` is a spare model, which this changes as it works.

    A parameter gets the value that the model's `_init_weights` gives it, or failing that, its constructor's.
    """

    def __init__(self, meta_model: HFModel, seed: int) -> None:
        self.meta_model = meta_model
        self.seed = seed
        self.parameters = dict(meta_model.named_parameters())
        self.blocks = group_by_block(meta_model, self.parameters)
        self.drawn: dict[str, nn.Parameter] = {}  # the parameters of one block at a time
        self.constructed: dict[frozenset[type[nn.Module]], HFModel] = {}  # by the classes whose parameters are real

    def draw(self, name: str) -> Tensor:
        if name not in self.drawn:
            self._draw_block(next(prefix for prefix, names in self.blocks.items() if name in names))
        value = self.drawn[name].detach()
        is_unset = value.isnan()
        if is_unset.any():
            value = torch.where(is_unset, self._from_constructor(name), value)
        return value

    def _draw_block(self, prefix: str) -> None:
        """Runs `_init_weights` over one block's parameters. They start as NaN, which shows what it leaves unset."""
        self.drawn = {}
        for name in self.blocks[prefix]:
            self.drawn[name] = nn.Parameter(torch.full(self.parameters[name].shape, math.nan))
            assign(self.meta_model, name, self.drawn[name])
        with seeded(derive_seed(self.seed, "weights", prefix)), torch.no_grad():
            _initialize(self.meta_model, self.meta_model, "", prefix)
        for name in self.blocks[prefix]:
            assign(self.meta_model, name, self.parameters[name])

    def _from_constructor(self, name: str) -> Tensor:
        """Returns the value that the model's constructor gives a parameter.

        The model is built again, with real parameters only in modules of the class that holds this one. The seed
        depends on that class alone, so the value doesn't depend on what else has been drawn.
        """
        classes = self._classes_holding(name)
        if classes not in self.constructed:
            class_names = sorted(holder.__name__ for holder in classes)
            with seeded(derive_seed(self.seed, "constructor", *class_names)), _empty_tensors_as_nan():
                self.constructed[classes] = plain_copy(self.meta_model, real=classes)
        value: Tensor = self.constructed[classes].get_parameter(name).detach()
        if value.is_meta or value.isnan().any():
            fault = "is computed from another module's weights" if value.is_meta else "is never initialised"
            raise UserError(f"{name} {fault}. Set it in the model's _init_weights, or start from model.model_path.")
        return value

    def _classes_holding(self, name: str) -> frozenset[type[nn.Module]]:
        """Returns the class of the module that holds a parameter. A tied one may have several."""
        classes = set()
        for other_name, parameter in self.meta_model.named_parameters(remove_duplicate=False):
            if parameter is self.parameters[name]:
                classes.add(type(owner_of(self.meta_model, other_name)))
        return frozenset(classes)


def _initialize(model: HFModel, module: nn.Module, path: str, prefix: str) -> None:
    """Calls `_init_weights` on the modules that are under `prefix` or lead to it.

    Children go first, as in transformers, since a parent may redraw its children's weights.
    """
    if isinstance(module, PreTrainedModel):
        model = module
    for name, child in module.named_children():
        child_path = f"{path}{name}."
        if child_path.startswith(prefix) or prefix.startswith(child_path):
            _initialize(model, child, child_path, prefix)
    model._init_weights(module)


@contextmanager
def _empty_tensors_as_nan() -> Iterator[None]:
    """Has torch fill uninitialised memory with NaN, which it does only in its deterministic mode."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    settings: Any = torch.utils.deterministic
    was_filling = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = was_filling
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)


def grow_embedding(embedding: Tensor, size: int, seed: int, name: str) -> Tensor:
    """Extends an embedding to `size` tokens.

    The new ones start near the mean of the old, which leaves the old tokens' probabilities nearly as they were.
    """
    old = embedding.float()
    mean = old.double().mean(0).float()
    deviation = old[:4096].double().std(0).float()
    generator = torch.Generator().manual_seed(derive_seed(seed, "new rows", name))
    noise = torch.randn(size - len(old), *old.shape[1:], generator=generator)
    return torch.cat([old, mean + 0.1 * deviation * noise])
