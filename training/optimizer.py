"""The optimizer, with its state laid out by name, and the learning-rate schedule."""

import math

import torch
from torch import Tensor, nn

from isotrain.configs.schema import OptimizerConfig
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import local
from isotrain.training.muon import muon_step

_WSD_DECAY = 0.2


class Optimizer:
    """Fused AdamW; with `muon`, only for what is not a hidden matrix. All state exists from the start."""

    def __init__(self, model: Model, mesh: Mesh, config: OptimizerConfig) -> None:
        self.config, self.mesh, self.dtype = config, mesh, model.dtype
        named = {name: x for name, x in model.lm.named_parameters() if x.requires_grad}
        self.parameters = list(named.values())
        hidden = {id(x) for block in model.blocks for x in block.parameters()} if config.type == "muon" else set()
        self.state: dict[str, Tensor] = {}
        self.muon: list[tuple[nn.Parameter, Tensor]] = []
        adam: dict[str, nn.Parameter] = {}
        for name, parameter in named.items():
            if id(parameter) in hidden and _is_matrix(name, parameter) and not _is_router(name) and "conv" not in name:
                self.state[f"{name}.momentum"] = torch.zeros_like(parameter)
                self.muon.append((parameter, self.state[f"{name}.momentum"]))
            else:
                adam[name] = parameter

        groups = [
            {
                "params": [x for name, x in adam.items() if _is_matrix(name, x) == decays],
                "weight_decay": config.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        betas = (config.betas[0], config.betas[1])
        self.adam = torch.optim.AdamW(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)
        for name, parameter in adam.items():
            moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = moments | {"step": torch.zeros((), device=local(parameter).device)}
            self.state |= {f"{name}.{part}": tensor for part, tensor in self.adam.state[parameter].items()}

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def step(self, lr: float, scale: float) -> None:
        """Update with the gradients multiplied by `scale`."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        # The fused kernel divides by this as it reads the gradients, as it does for a GradScaler, which saves a pass.
        device = local(self.parameters[0]).device
        self.adam.grad_scale = torch.full((), 1 / scale, device=device)  # type: ignore[attr-defined]
        self.adam.step()
        gradients = [local(parameter.grad) for parameter, _ in self.muon if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, scale)
            muon_step(self.muon, lr, self.config.weight_decay, self.mesh, self.dtype)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _is_matrix(name: str, parameter: Tensor) -> bool:
    """Some models have norms and biases of two dimensions."""
    *_, owner, leaf = ["", *name.split(".")]
    return parameter.ndim >= 2 and "bias" not in leaf and "norm" not in owner


def _is_router(name: str) -> bool:
    return name.endswith((".gate.weight", ".router.weight"))


def learning_rate(config: OptimizerConfig, step: int, progress: float) -> float:
    """For the step after `step` steps, when `progress` of the run is done. Warm-up starts at zero."""
    warmup = config.lr_warmup_ratio
    if step < config.lr_warmup_steps:
        return config.lr * step / config.lr_warmup_steps
    if progress < warmup:
        return config.lr * progress / warmup
    if config.lr_warmup_steps:
        warmup = progress * config.lr_warmup_steps / step  # the progress when warm-up ended, at the pace so far
    done = min(1.0, (progress - warmup) / (1 - warmup)) if warmup < 1 else 1.0
    height = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / _WSD_DECAY),
    }[config.lr_decay_style]
    return config.lr_min + (config.lr - config.lr_min) * height
