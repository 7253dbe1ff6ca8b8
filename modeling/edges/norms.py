"""Puts torch's fused RMSNorm in the place of a model's own, where the two are found to agree."""

import inspect
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fuse_norms(model: nn.Module) -> list[nn.Module]:
    """Replaces the forward pass of each module that is found to compute a plain RMSNorm, and returns them."""
    fused = []
    for module in model.modules():
        eps = _epsilon(module)
        if "RMSNorm" in type(module).__name__ and isinstance(eps, float) and _is_plain(module, eps):
            module.forward = MethodType(_fused_forward, module)
            fused.append(module)
    return fused


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


@torch.no_grad()
def _is_plain(module: nn.Module, eps: float) -> bool:
    """Tells whether the module gives the results of `F.rms_norm`, and keeps bf16 as bf16.

    Its name proves nothing: Gemma adds one to its weight, and other norms have gates or groups.
    """
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False

    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(tensors["weight"].shape, generator=generator)
    states = torch.randn(1, 3, len(weight), generator=generator)
    # The second token is small enough for epsilon to matter, and the third large enough for a clamp to.
    states = states * torch.tensor([[1.0], [eps**0.5], [1e4]])
    try:
        in_fp32 = torch.func.functional_call(module, {"weight": weight}, (states,))
        in_bf16 = torch.func.functional_call(module, {"weight": weight.bfloat16()}, (states.bfloat16(),))
        expected = F.rms_norm(states, weight.shape, weight, eps)
        is_close = torch.allclose(in_fp32, expected, rtol=1e-5, atol=1e-6)
    except (RuntimeError, TypeError, ValueError):  # such as a kernel that runs only on a GPU
        return False
    return is_close and in_bf16.dtype == torch.bfloat16


def _fused_forward(module: Any, hidden_states: Tensor) -> Any:
    """Runs the fused kernel, unless there are two dtypes, which it doesn't take."""
    if hidden_states.dtype != module.weight.dtype:
        return type(module).forward(module, hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, _epsilon(module))
