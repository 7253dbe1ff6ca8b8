"""The optimizer, with its state laid out by name."""

import logging
import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isotrain.configs.schema import OptimizerConfig, parse_lr_scales
from isotrain.modeling.edges.layer_kinds import matrices
from isotrain.modeling.model import Model
from isotrain.modeling.options.lr_scales import lr_factors
from isotrain.parallel.edges.tensors import local
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.options.bitwise import AlignedAdamW, squared_norm_terms
from isotrain.parallel.sharding import squared_norm
from isotrain.training.options.muon import muon_step

log = logging.getLogger(__name__)


class Optimizer:
    """Fused AdamW, or Muon for the blocks' matrices with AdamW for the rest.

    All of its state exists from the start, so that a checkpoint can be read straight into it.
    """

    def __init__(self, model: Model, mesh: Mesh, config: OptimizerConfig, stored: Collection[str] = ()) -> None:
        """A parameter keeps the kind of state that it has among the `stored` names of a checkpoint's tensors."""
        self.config, self.mesh, self.dtype = config, mesh, model.dtype
        self.is_bitwise = model.is_bitwise
        self.parameters: list[nn.Parameter] = []
        self.state: dict[str, Tensor] = {}
        # By their factor of the learning rate, Muon's parameters with their momenta.
        self.muon: dict[float, list[tuple[nn.Parameter, Tensor]]] = {}

        factors = lr_factors(model.lm, parse_lr_scales(config.lr_scales))
        in_blocks = set(nn.ModuleList(model.blocks).parameters())
        is_hidden = matrices(model.lm)
        for_adam: dict[str, nn.Parameter] = {}
        for name, parameter in model.lm.named_parameters():
            if not parameter.requires_grad:
                continue
            self.parameters.append(parameter)
            suits_muon = config.type == "muon" and parameter in in_blocks and is_hidden.get(name)
            if f"optimizer.{name}.momentum" in stored or (suits_muon and f"optimizer.{name}.step" not in stored):
                momentum = torch.zeros_like(parameter)
                self.state[f"{name}.momentum"] = momentum
                self.muon.setdefault(factors[name], []).append((parameter, momentum))
            else:
                for_adam[name] = parameter

        defaults = OptimizerConfig()
        if not for_adam and (config.betas, config.eps) != (defaults.betas, defaults.eps):
            log.warning("train.optimizer.betas and eps do nothing here, since Muon updates all that trains.")
        kind = AlignedAdamW if self.is_bitwise else torch.optim.AdamW
        self.adam = _build_adamw(kind, for_adam, factors, is_hidden.keys(), config)
        for name, parameter in for_adam.items():
            for part, tensor in self.adam.state[parameter].items():
                self.state[f"{name}.{part}"] = tensor

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def squared_gradient_norm(self) -> Tensor:
        """Returns this rank's part of it, as one or more terms. Those of all ranks add up to the whole."""
        if self.is_bitwise:
            return squared_norm_terms(self.gradients())
        return squared_norm(self.gradients(), self.mesh)

    def clip_and_step(self, lr: float, norm: float, weight: float) -> None:
        """Updates with the gradients divided by `weight` and clipped, and clears them. `norm` is after the division.

        A gradient that isn't finite never reaches the weights: every rank sees the same norm, and skips the update.
        """
        if math.isfinite(norm):
            limit = self.config.max_grad_norm or math.inf
            self.step(lr, scale=min(1.0, limit / (norm + 1e-6)) / weight)
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, lr: float, scale: float) -> None:
        """Updates with the gradients multiplied by `scale`."""
        for group in self.adam.param_groups:
            group["lr"] = lr * group["factor"]
        # The fused kernel divides by this as it reads the gradients, as it does for a GradScaler, which saves a pass.
        device = local(self.parameters[0]).device
        self.adam.grad_scale = torch.full((), 1 / scale, device=device)  # type: ignore[attr-defined]
        self.adam.step()

        for factor, pairs in self.muon.items():
            gradients = [local(parameter.grad) for parameter, _ in pairs if parameter.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, scale)
                muon_step(pairs, lr * factor, self.config.weight_decay, self.mesh, self.dtype, self.is_bitwise)


def _build_adamw(
    kind: type[torch.optim.AdamW],
    parameters: dict[str, nn.Parameter],
    factors: dict[str, float],
    decayed: Collection[str],
    config: OptimizerConfig,
) -> torch.optim.AdamW:
    """Groups parameters by their factor of the learning rate, and by weight decay, which only matrices get.

    Experts that are shared out have a mesh of their own, and so groups of their own: one kernel takes one mesh.
    """
    members: dict[tuple[float, float, DeviceMesh | None], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decay = config.weight_decay if name in decayed else 0.0
        members.setdefault((factors[name], decay, getattr(parameter, "device_mesh", None)), []).append(parameter)
    groups = [{"params": [], "factor": 1.0}]  # torch wants a group, even if Muon updates all that trains
    for (factor, decay, _), group in members.items():
        groups.append({"params": group, "factor": factor, "weight_decay": decay})
    betas = (config.betas[0], config.betas[1])
    adamw = kind(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)
    for parameter in parameters.values():
        adamw.state[parameter] = {
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
            "step": torch.zeros((), device=local(parameter).device),
        }
    return adamw
