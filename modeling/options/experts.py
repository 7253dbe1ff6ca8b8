"""Follows the routers of a mixture of experts: their load, their biases and the loss that balances them."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.utils.output_capturing import _active_collector

from isotrain.data.batch import Batch
from isotrain.modeling.edges.meta_model import owner_of
from isotrain.modeling.model import Balance, OwnTokens
from isotrain.parallel.options.experts import find_experts
from isotrain.parallel.world import upload

if TYPE_CHECKING:
    from isotrain.modeling.options.padded import Padded

_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")


def collected_router_logits() -> list[Tensor]:
    """Returns the list that the running forward pass adds its router logits to. It is private to transformers."""
    collected = _active_collector.get() or {}
    router_logits: list[Tensor] = collected.get("router_logits", [])
    return router_logits


def run_collecting_router_logits(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a compiled block with an empty list for its router logits, and adds them to the model's afterwards.

    The model's list sits in a context variable, which would break the graph, and it grows with each layer, which
    would give each layer a graph of its own.
    """
    model_logits = collected_router_logits()
    block_logits: list[Tensor] = []
    _active_collector.compiling = True
    _active_collector.global_var = {"router_logits": block_logits}
    try:
        return compiled(*args, **kwargs)
    finally:
        _active_collector.compiling = False
        _active_collector.global_var = None
        model_logits.extend(block_logits)


@functools.cache
def make_grouped_mm_traceable() -> None:
    """Hides the backward pass of fp32 experts from the compiler, as transformers 5.17 fails to. It is private there."""
    if hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        return

    @torch.library.custom_op("isotrain::grouped_mm_backward", mutates_args=())
    def gradients(rows: Tensor, weights: Tensor, offsets: Tensor, gradient: Tensor) -> list[Tensor]:
        context = SimpleNamespace(saved_tensors=(rows, weights), offs=offsets)
        return list(moe._grouped_mm_fallback_backward(context, gradient)[:2])

    gradients.register_fake(lambda rows, weights, *_: [torch.empty_like(rows), torch.empty_like(weights)])
    torch.library.register_autograd(
        "transformers::grouped_mm_fallback",
        lambda context, gradient: (*gradients(*context.saved_tensors, context.offs, gradient), None),
        setup_context=moe._grouped_mm_fallback_setup_context,
    )


class _Choices:
    """Is a hook that keeps the experts which each token of the latest forward pass chose, [T, k]."""

    def __init__(self) -> None:
        self.chosen: Tensor | None = None

    def __call__(self, experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.chosen = args[1] if len(args) > 1 else kwargs.get("top_k_index")


class Routers:
    """Adds up the experts' load over forward passes, from the choices that the experts are called with.

    The hooks only keep a tensor, which a compiled graph can do too. Counting follows the forward pass, so recomputation
    is never counted.
    """

    def __init__(self, lm: Any, device: torch.device) -> None:
        self.lm, self.device = lm, device
        self.layers = _routed_layers(lm)
        config = lm.config.get_text_config()
        self.top_k = getattr(config, "num_experts_per_tok", None) or 0
        has_logits = bool(self.top_k) and hasattr(config, "output_router_logits")
        # The weight of the balancing loss, or None for a model that has no such loss.
        self.coefficient: float | None = getattr(config, "router_aux_loss_coef", None) if has_logits else None
        self.reads_logits = has_logits and (self.coefficient is not None or not self.layers)
        self.hooks = [_Choices() for _ in self.layers]
        for experts, hook in zip(self.layers, self.hooks, strict=True):
            experts.register_forward_pre_hook(hook, with_kwargs=True)
        self.load: Tensor | None = None

    @functools.cached_property
    def biases(self) -> dict[int, str]:
        """The name of each bias that chooses among a layer's experts, by that layer's row in the load."""
        paths = {module: path for path, module in self.lm.named_modules()}
        biases = {name: buffer for name, buffer in self.lm.named_buffers() if is_router_bias(name)}
        names = {}
        for index, experts in enumerate(self.layers):
            parent = paths[experts].replace(".base_layer", "").rpartition(".")[0]
            for name, bias in biases.items():
                if name.startswith(f"{parent}.") and bias.numel() == experts.num_experts:
                    names[index] = name
        return names

    def follow(self, batch: Batch, output: Any, own: OwnTokens, padded: "Padded | None") -> Balance:
        """Counts the forward pass that has just given `output`, and returns the function for its balancing loss."""
        logits = getattr(output, "router_logits", None) or ()
        # Evaluation and a reference's pass have no gradients, and aren't part of the load.
        if torch.is_grad_enabled() and (self.layers or logits):
            weights = padded.spread(_token_weights(batch), 0) if padded else own.of(_token_weights(batch))
            self._count(upload(weights, self.device), logits)
        if not logits or self.coefficient is None:
            return lambda: None
        rows = padded.spread(batch.rows, -1) if padded else own.of(batch.rows)
        return lambda: _balance(logits, upload(rows, self.device), batch.row_count, self.top_k, own)

    def _count(self, weights: Tensor, router_logits: Sequence[Tensor]) -> None:
        """Adds a pass to the load. `weights` [T] says how often each token counts.

        The router logits serve for a model whose experts aren't told of the choices, such as Llama 4.
        """
        if self.layers:
            sizes = [experts.num_experts for experts in self.layers]
            choices = self.take_choices()
        else:
            sizes = [logits.shape[-1] for logits in router_logits]
            choices = [logits.flatten(0, -2).topk(self.top_k).indices for logits in router_logits]
        if self.load is None:
            self.load = weights.new_zeros(len(sizes), max(sizes))
            for load, size in zip(self.load, sizes, strict=True):
                if size < len(load):
                    load[size:] = -1
        for load, chosen in zip(self.load, choices, strict=True):
            if chosen is not None:  # a layer that text never reaches has none
                load.index_add_(0, chosen.flatten(), weights[:, None].expand_as(chosen).flatten())

    def take_choices(self) -> list[Tensor | None]:
        """Returns each layer's choices, [T, k], or None if the layer hasn't run since the last call."""
        choices = [hook.chosen for hook in self.hooks]
        for hook in self.hooks:
            hook.chosen = None
        return choices

    def take_load(self) -> Tensor | None:
        """Returns the whole counts since the last call, [layers, experts], or None if there are none.

        A layer that has fewer experts than the others is filled up with negative numbers.
        """
        load, self.load = self.load, None
        return load


def _balance(router_logits: Sequence[Tensor], rows: Tensor, count: int, top_k: int, own: OwnTokens) -> Tensor:
    """Computes the Switch Transformer loss as transformers does, but for each of `count` packed rows.

    A packed row is the same on any layout, where a micro-batch is not. `rows` [T] gives the packed row of each token,
    and -1 for padding. An even load gives a loss of `top_k`.
    """
    # A matmul with this sums over the tokens of each packed row.
    membership = (rows == torch.arange(count, device=rows.device)[:, None]).float()  # [packed rows, T]
    layer_probabilities = []
    layer_choices = []
    for logits in router_logits:
        probabilities = logits.flatten(0, -2).float().softmax(-1)  # [T, experts]
        is_chosen = torch.zeros_like(probabilities)
        is_chosen.scatter_(1, probabilities.topk(top_k).indices, 1.0)
        layer_probabilities.append(membership @ probabilities)
        layer_choices.append(membership @ is_chosen)
    probability_sums = own.total(torch.stack(layer_probabilities))  # [layers, packed rows, experts]
    choice_counts = own.total(torch.stack(layer_choices))  # the same shape

    # Normalised over the experts, the sums give a packed row's mean over its layers and tokens.
    mean_probability = F.normalize(probability_sums.sum(0), p=1, dim=-1)
    choice_share = F.normalize(choice_counts.sum(0), p=1, dim=-1)
    experts = choice_share.shape[-1]
    return (mean_probability * choice_share).sum(-1) * experts * top_k


def _routed_layers(lm: nn.Module) -> list[Any]:
    """Returns the experts modules that are told which experts to use. A few predate transformers' interface."""
    older = [module for name, module in lm.named_modules() if name.endswith(".experts")]
    told = [module for module in older if "top_k_index" in inspect.signature(module.forward).parameters]
    return find_experts(lm) or [module for module in told if hasattr(module, "num_experts")]


def _token_weights(batch: Batch) -> Tensor:
    """Returns how many sequences each token is part of, [T]: none for padding, and for a prompt its children.

    So the counts don't depend on whether the micro-batches share a prompt or repeat it.
    """
    weights = (batch.rows >= 0).long()
    children = Counter(segment.parent for segment in batch.segments if segment.parent is not None)
    for index, count in children.items():
        prompt = batch.segments[index]
        weights[prompt.start : prompt.stop] = count
    return weights


def is_router_bias(name: str) -> bool:
    return name.rpartition(".")[2] in _BIAS_NAMES


def hold_biases_as_buffers(lm: nn.Module) -> None:
    """Most models hold a router's bias as a buffer, and a few as a frozen parameter, which no checkpoint would hold."""
    for name, parameter in list(lm.named_parameters()):
        if is_router_bias(name) and not parameter.requires_grad:
            owner, attribute = owner_of(lm, name), name.rpartition(".")[2]
            delattr(owner, attribute)
            owner.register_buffer(attribute, torch.zeros(parameter.shape))
