"""Mixed precision on one device, without FSDP: the weights are cast once a step."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isotrain.parallel.edges.tensors import uncast_parameters

_MAX_STATE_SHARE = 0.75  # of a GPU's memory; past it, one GPU does without copies of the weights
_FLUSH_ELEMENTS = 2**27  # gradients move to fp32 in batches of about this size, which takes few calls and little memory


def copies_fit(model: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, device_memory: float) -> bool:
    """Says whether there is room for copies of what trains, or they take less than FSDP keeps gathered, as in LoRA."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    resharded = sum(parameter.numel() for parameter in nn.ModuleList(blocks[:-1]).parameters())
    # A weight that trains has a gradient and two moments, all in fp32, besides its copy.
    has_room = weights * dtype.itemsize + trainable * 16 <= _MAX_STATE_SHARE * device_memory
    return has_room or trainable < weights - resharded


class WeightCopies:
    """Copies in the compute dtype stand in for the trainable weights, from a step's first forward pass to its end.

    Between steps the model holds its fp32 parameters with their fp32 gradients, as it does under FSDP.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model = model
        self.dtype = dtype
        self.copies: dict[nn.Parameter, nn.Parameter] = {}  # by their fp32 weights
        # Each entry is a module, a name in it, and the fp32 weight of that name. A tied weight has several.
        self.places: list[tuple[nn.Module, str, nn.Parameter]] = []
        self.are_in_place = False
        self.is_last_backward = True  # the caller clears it while more micro-batches of the step follow
        self.is_in_backward = False
        self.pending: list[nn.Parameter] = []  # the weights whose copies hold a gradient
        self.pending_elements = 0
        model.register_forward_pre_hook(lambda *_: self.swap_in())

    @torch.no_grad()
    def swap_in(self) -> None:
        """Casts the current weights into the copies and puts those in the model, unless they are there already."""
        if self.are_in_place:
            return
        if not self.copies:  # only now, since the model was on the meta device when this object was made
            self._make_copies()
        torch._foreach_copy_([*self.copies.values()], [*self.copies])
        for module, name, weight in self.places:
            module._parameters[name] = self.copies[weight]
        self.are_in_place = True

    def swap_out(self) -> None:
        """Puts the fp32 weights back in the model."""
        for module, name, weight in self.places:
            module._parameters[name] = weight
        self.are_in_place = False

    def _make_copies(self) -> None:
        uncast = uncast_parameters(self.model)
        for module in self.model.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                if not weight.requires_grad or weight in uncast:
                    continue
                self.places.append((module, name, weight))
                if weight not in self.copies:
                    copy = self.copies[weight] = nn.Parameter(torch.empty_like(weight, dtype=self.dtype))
                    copy.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, weight))

    def _on_gradient(self, weight: nn.Parameter, copy: Tensor) -> None:
        """Autograd calls this when the gradient of a weight's copy is complete."""
        if not self.is_in_backward:
            self.is_in_backward = True
            # The API is private to torch, whose FSDP uses it so too.
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self.pending.append(weight)
        self.pending_elements += weight.numel()
        if self.pending_elements >= _FLUSH_ELEMENTS:
            self._flush()

    def _end_backward(self) -> None:
        self._flush()
        self.is_in_backward = False
        if self.is_last_backward:
            self.swap_out()

    @torch.no_grad()
    def _flush(self) -> None:
        """Moves the pending gradients to the fp32 weights, where micro-batches add up."""
        # Both map an fp32 gradient to what goes into it. A step's first gradient is copied, and later ones are added.
        to_copy: dict[Tensor, Tensor] = {}
        to_add: dict[Tensor, Tensor] = {}
        for weight in self.pending:
            copy = self.copies[weight]
            if copy.grad is None:
                continue
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
                to_copy[weight.grad] = copy.grad
            else:
                to_add[weight.grad] = copy.grad
            copy.grad = None
        if to_copy:
            torch._foreach_copy_(list(to_copy), list(to_copy.values()))
        if to_add:
            torch._foreach_add_(list(to_add), list(to_add.values()))
        self.pending = []
        self.pending_elements = 0
