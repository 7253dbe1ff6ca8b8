"""Mixed precision on one device, without FSDP: the fp32 weights are cast once a step, not in every forward pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

_FLUSH_ELEMENTS = 2**27  # gradients move to fp32 in batches of about this size, which takes few calls and little memory


class WeightCopies:
    """Copies in the compute dtype stand in for the trainable weights, from a step's first forward pass to its end.

    Between steps the model holds its fp32 parameters with their fp32 gradients, as it does under FSDP.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.copies: dict[nn.Parameter, nn.Parameter] = {}  # by their fp32 weights
        self.places: list[tuple[nn.Module, str, nn.Parameter]] = []  # a tied weight has several
        self.are_in_place = False
        self.is_last_backward = True
        self.finished: list[nn.Parameter] = []  # weights whose copies hold a gradient
        self.finished_elements = 0
        self.is_in_backward = False
        model.register_forward_pre_hook(lambda *_: self.swap_in())

    @torch.no_grad()
    def swap_in(self) -> None:
        if self.are_in_place:
            return
        if not self.copies:  # only now, since the model was on the meta device when this was made
            self._make_copies()
        torch._foreach_copy_(list(self.copies.values()), list(self.copies))
        for module, name, weight in self.places:
            module._parameters[name] = self.copies[weight]
        self.are_in_place = True

    def swap_out(self) -> None:
        for module, name, weight in self.places:
            module._parameters[name] = weight
        self.are_in_place = False

    def _make_copies(self) -> None:
        for module in self.model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if weight.requires_grad:
                    self.places.append((module, name, weight))
        for weight in dict.fromkeys(weight for _, _, weight in self.places):
            self.copies[weight] = nn.Parameter(torch.empty_like(weight, dtype=self.dtype))
            self.copies[weight].register_post_accumulate_grad_hook(functools.partial(self._take_gradient, weight))

    def _take_gradient(self, weight: nn.Parameter, copy: Tensor) -> None:
        if not self.is_in_backward:
            self.is_in_backward = True
            _call_after_backward(self._end_backward)
        self.finished.append(weight)
        self.finished_elements += weight.numel()
        if self.finished_elements >= _FLUSH_ELEMENTS:
            self._flush()

    def _end_backward(self) -> None:
        self._flush()
        self.is_in_backward = False
        if self.is_last_backward:
            self.swap_out()

    @torch.no_grad()
    def _flush(self) -> None:
        """Moves the finished gradients to the fp32 weights, where micro-batches add up."""
        first: dict[Tensor, Tensor] = {}  # from each fp32 gradient to what goes into it
        later: dict[Tensor, Tensor] = {}
        for weight in self.finished:
            copy = self.copies[weight]
            if copy.grad is None:
                continue
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
                first[weight.grad] = copy.grad
            else:
                later[weight.grad] = copy.grad
            copy.grad = None
        if first:
            torch._foreach_copy_(list(first), list(first.values()))
        if later:
            torch._foreach_add_(list(later), list(later.values()))
        self.finished, self.finished_elements = [], 0


def _call_after_backward(callback: Callable[[], None]) -> None:
    """This is private to torch, whose FSDP ends its backward pass in the same way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
