"""Runs a CPU's matmuls and convolutions through kernels of oneDNN that can be faster than those that torch picks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MIN_WIDTH = 128  # below this, as in an adapter, preparing the matmul costs more than it saves


def use_onednn(module: nn.Module) -> None:
    """Makes the module's wide linear layers use oneDNN."""
    for layer in _wide_layers(module):
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


@contextmanager
def prepacked(module: nn.Module) -> Iterator[None]:
    """Within the block, the wide linear layers use copies of their weights that are in oneDNN's own layout.

    It is for sampling, whose matmuls have so few tokens that reordering the weights each time would be most of the
    work.
    """
    packed_layers = []
    for layer in _wide_layers(module):
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32 and not hasattr(layer, "token_adapter"):
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight)
            layer.forward = functools.partial(_matmul, weight=weight, bias=layer.bias)  # type: ignore[method-assign]
            packed_layers.append(layer)
    yield
    for layer in packed_layers:
        del layer.forward


def _wide_layers(module: nn.Module) -> list[nn.Linear]:
    """Returns the layers that gain from oneDNN. Subclasses of `nn.Linear` are left out: they may compute otherwise."""
    if not torch.backends.mkldnn.is_available():
        return []
    layers = [layer for layer in module.modules() if type(layer) is nn.Linear]
    return [layer for layer in layers if min(layer.in_features, layer.out_features) >= _MIN_WIDTH]


def _forward(layer: nn.Linear, x: Tensor) -> Any:
    return _linear(x, layer.weight, layer.bias)


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes what `F.linear` does, with torch's private operator for oneDNN."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return output


# torch's operator has no gradient, and compiles only with constant weights, so this one wraps it.
_linear = torch.library.custom_op("isotrain::linear", _matmul, mutates_args=())


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)  # only the weight's gradient needs the input


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad
    flat_gradient = gradient.reshape(-1, gradient.shape[-1])
    x_gradient = _linear(gradient, weight.T, None) if needs_x else None
    weight_gradient = flat_gradient.T @ x.reshape(-1, x.shape[-1]) if needs_weight else None
    return x_gradient, weight_gradient, flat_gradient.sum(0) if needs_bias else None


_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))
_linear.register_autograd(_backward, setup_context=_setup_context)


class ChannelsLast(TorchFunctionMode):
    """Convolves tokens as they lie in memory, in half the time. `conv1d` would transpose them, and `conv2d` doesn't."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_conv1d if function is F.conv1d else function)(*args, **kwargs or {})


def _conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, *more: Any, **named: Any
) -> Any:
    padding = (0, padding) if isinstance(padding, int) else (0, *padding)
    return F.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, stride, padding, *more, **named).squeeze(2)
