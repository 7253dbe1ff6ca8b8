"""Linear layers on the CPU through oneDNN, where its fp32 products are faster than MKL's."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WIDTH = 128  # below this, as in an adapter, preparing the product costs more than it saves


def onednn_is_faster() -> bool:
    """On AMD, MKL leaves AVX-512 unused. With only AVX2, it is slightly ahead. A timed choice would not repeat."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(module: nn.Module) -> None:
    for layer in _wide_layers(module) if onednn_is_faster() else ():
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


@contextmanager
def prepacked(module: nn.Module) -> Iterator[None]:
    """For sampling, whose products have so few rows that laying the weights out each time would be most of the work."""
    layers = [x for x in _wide_layers(module) if x.weight.is_cpu and x.weight.dtype == torch.float32]
    for layer in layers:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight)
        layer.forward = functools.partial(_product, weight=weight, bias=layer.bias)  # type: ignore[method-assign]
    yield
    for layer in layers:
        del layer.forward


def _wide_layers(module: nn.Module) -> list[nn.Linear]:
    layers = (layer for layer in module.modules() if type(layer) is nn.Linear and torch.backends.mkldnn.is_available())
    return [layer for layer in layers if min(layer.in_features, layer.out_features) >= _MIN_WIDTH]


def _forward(layer: nn.Linear, x: Tensor) -> Any:
    return _linear(x, layer.weight, layer.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's operator is private, has no gradient, and compiles only with constant weights."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return product


_linear = torch.library.custom_op("isotrain::linear", _product, mutates_args=())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    flat = gradient.reshape(-1, gradient.shape[-1])
    return (
        _linear(gradient, weight.T, None) if ctx.needs_input_grad[0] else None,
        flat.T @ x.reshape(-1, x.shape[-1]) if ctx.needs_input_grad[1] else None,
        flat.sum(0) if ctx.needs_input_grad[2] else None,
    )


_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
_linear.register_autograd(_backward, setup_context=_remember)
