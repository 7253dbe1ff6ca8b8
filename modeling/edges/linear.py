"""Puts faster kernels in the place of a model's own: oneDNN's matmuls on the CPU, and torch's fused RMSNorm."""

import inspect
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_WIDTH = 128  # below this, as in an adapter, preparing the matmul costs more than it saves


def onednn_is_faster() -> bool:
    """Tells whether oneDNN beats MKL on this CPU. It goes by the instruction set, since a timing would not repeat.

    On AMD, MKL leaves AVX-512 unused. With only AVX2, MKL is slightly ahead.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(module: nn.Module) -> None:
    """Makes the module's wide linear layers use oneDNN, if it is faster."""
    if not onednn_is_faster():
        return
    for layer in wide_layers(module):
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


def wide_layers(module: nn.Module) -> list[nn.Linear]:
    """Returns the layers that gain from oneDNN. Subclasses of `nn.Linear` are left out: they may compute otherwise."""
    if not torch.backends.mkldnn.is_available():
        return []
    layers = []
    for layer in module.modules():
        if type(layer) is nn.Linear and min(layer.in_features, layer.out_features) >= _MIN_WIDTH:
            layers.append(layer)
    return layers


def _forward(layer: nn.Linear, x: Tensor) -> Any:
    return _linear(x, layer.weight, layer.bias)


def onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes what `F.linear` does, with torch's private operator for oneDNN."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output


# torch's operator has no gradient, and compiles only with constant weights, so this one wraps it.
_linear = torch.library.custom_op("isotrain::linear", onednn_matmul, mutates_args=())


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    if not weight.requires_grad:  # only the weight's gradient needs the input
        x = None
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    flat_gradient = gradient.reshape(-1, gradient.shape[-1])
    x_gradient = weight_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        x_gradient = _linear(gradient, weight.T, None)
    if ctx.needs_input_grad[1]:
        weight_gradient = flat_gradient.T @ x.reshape(-1, x.shape[-1])
    if ctx.needs_input_grad[2]:
        bias_gradient = flat_gradient.sum(0)
    return x_gradient, weight_gradient, bias_gradient


_linear.register_fake(_empty_output)
_linear.register_autograd(_backward, setup_context=_setup_context)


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
