"""`train.optimizer.type` as any `torch.optim` class. Each rank runs it on its own shards, as plain tensors.

That is right only if it treats each element on its own, and keeps all that it knows in its state. A probe checks both.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isotrain.common.errors import UserError
from isotrain.common.options.named_code import describe, load_function
from isotrain.configs.schema import OptimizerConfig, TrainConfig
from isotrain.parallel.edges.tensors import local
from isotrain.training.optimizer import Group

_KEY = "train.optimizer.type"
_PROBE_STEPS = 8  # RAdam changes its rule after five
_PROBE_RATE = 0.01
_PROBE_SHARDS = [3, 1, 0]  # rows of the probe's matrix

Shapes = Mapping[str, torch.Size]


class TorchOptimizer:
    """The class makes a parameter's state at its first gradient, unless a checkpoint has `stored` that."""

    def __init__(self, groups: list[Group], config: OptimizerConfig, stored: Shapes) -> None:
        self.name = config.type
        self.parameters: dict[str, Tensor] = {}
        for group in groups:
            self.parameters |= dict(zip(group["names"], group["params"], strict=True))
        self.shards = {name: nn.Parameter(local(parameter)) for name, parameter in self.parameters.items()}
        groups = [group | {"params": [self.shards[name] for name in group["names"]]} for group in groups]
        self.optimizer = _build(groups, config)
        self.numbers: list[tuple[dict[str, Any], str, type]] = []  # in the state, that are tensors until the next step
        if stored:
            self._make_room(stored, config)

    def _make_room(self, stored: Shapes, config: OptimizerConfig) -> None:
        """Allocates the state that a checkpoint has. A step on a small matrix shows the type of each part of it."""
        matrix = nn.Parameter(next(iter(self.shards.values())).new_ones(2, 2))
        matrix.grad = torch.ones_like(matrix)
        example = _build([_group_of(matrix, config)], config)
        example.step()
        for key, shape in stored.items():
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            if not key.startswith("optimizer.") or name not in self.shards:
                continue
            state, value = self.optimizer.state[self.shards[name]], example.state[matrix].get(part)
            if isinstance(value, int | float):
                state[part] = torch.zeros((), dtype=torch.float64)
                self.numbers.append((state, part, type(value)))
            else:  # a part that only a later step makes is taken to be like the weight
                state[part] = (matrix if value is None else value).new_zeros(self.shards[name].shape if shape else ())

    @property
    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.parameters.items():
            for part, value in self.optimizer.state.get(self.shards[name], {}).items():
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64)
                if value is None:
                    continue
                if not isinstance(value, Tensor) or value.shape not in ((), self.shards[name].shape):
                    raise UserError(
                        f"{_KEY}: {self.name} keeps {part}, which is no number or tensor of a weight's shape."
                    )
                if value.ndim and isinstance(parameter, DTensor):
                    value = _sharded_like(parameter, value)
                tensors[f"{name}.{part}"] = value
        return tensors

    def step(self, lr: float, scale: float) -> None:
        while self.numbers:
            state, part, kind = self.numbers.pop()
            state[part] = kind(state[part].item())
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["factor"]
        for name, shard in self.shards.items():
            gradient = self.parameters[name].grad
            shard.data = local(self.parameters[name])  # FSDP may have moved it since
            shard.grad = None if gradient is None else local(gradient)
        torch._foreach_mul_([shard.grad for shard in self.shards.values() if shard.grad is not None], scale)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _sharded_like(parameter: DTensor, shard: Tensor) -> DTensor:
    """Shares the shard's memory. `from_local` would copy one that is offloaded to the mesh's device."""
    return DTensor(shard, parameter._spec, requires_grad=False)


def _build(groups: list[Group], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Passes on those of the recipe's settings that the class takes. The others must be at their defaults."""
    kind = load_function(_KEY, config.type, "class")
    arguments = inspect.signature(kind).parameters
    takes = set(arguments)
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        takes |= kind([nn.Parameter(torch.ones(2, 2))], lr=config.lr).defaults.keys()
    takes -= getattr(kind, "keywords", {}).keys()  # those that a `functools.partial` has fixed

    settings = {"betas": tuple(config.betas), "eps": config.eps, "weight_decay": config.weight_decay}
    for name in settings.keys() - takes:
        if getattr(config, name) != getattr(OptimizerConfig(), name):
            raise UserError(f"train.optimizer.{name} is set, but {config.type} takes no {name}, or has its own.")
    if "weight_decay" not in takes:
        groups = [{key: value for key, value in group.items() if key != "weight_decay"} for group in groups]
    optimizer: torch.optim.Optimizer = kind(
        groups, lr=config.lr, **{name: settings[name] for name in takes & settings.keys()}
    )
    if "weight_decay" not in takes and optimizer.defaults.get("weight_decay"):
        raise UserError(f"{config.type} would decay norms and biases too. Set train.optimizer.weight_decay instead.")
    return optimizer


def _group_of(parameter: Tensor, config: OptimizerConfig) -> Group:
    return {"params": [parameter], "names": ["weight"], "factor": 1.0, "weight_decay": config.weight_decay}


def check_optimizer(train: TrainConfig) -> None:
    """Refuses a class that ends elsewhere on a matrix's shards, with a resume after each step, than on the whole."""
    config = train.optimizer
    if train.bitwise:
        raise UserError(f"train.bitwise needs adamw or muon as {_KEY}: {config.type} may round by where a shard ends.")
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(1 + _PROBE_STEPS, sum(_PROBE_SHARDS), 5, generator=generator)
    try:
        whole = nn.Parameter(start.clone())
        plain = _build([_group_of(whole, config) | {"lr": _PROBE_RATE}], config)
        for gradient in gradients:
            whole.grad = gradient.clone()
            plain.step()
        shards = zip(*(matrix.split(_PROBE_SHARDS) for matrix in (start, *gradients)), strict=True)
        sharded = torch.cat([_train_with_resumes(first, rest, config) for first, *rest in shards])
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{_KEY}: {config.type} can't take a step on a shard of a weight: {describe(error)}.") from None
    if not torch.allclose(sharded, whole, rtol=0, atol=1e-3 * (whole - start).abs().max().item() + 1e-6):
        raise UserError(
            f"{_KEY}: {config.type} gives other weights on shards, or after a resume. It must update each element on "
            "its own, and keep all that it knows in its state."
        )


def _train_with_resumes(start: Tensor, gradients: list[Tensor], config: OptimizerConfig) -> Tensor:
    shard = nn.Parameter(start.clone())
    saved: dict[str, Tensor] = {}
    for gradient in gradients:
        shapes = {f"optimizer.{name}": tensor.shape for name, tensor in saved.items()}
        optimizer = TorchOptimizer([_group_of(shard, config)], config, shapes)
        for name, tensor in saved.items():
            optimizer.state[name].copy_(tensor)
        shard.grad = gradient.clone()
        optimizer.step(_PROBE_RATE, scale=1.0)
        saved = optimizer.state
    return shard.detach()
