"""The output head, run on targets only and in chunks, so that no tokens x vocabulary tensor exists."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.modeling.edges.hf_config import HFConfig

CHUNK_TARGETS = {"cpu": 512, "cuda": 2048}
EACH = "_each"  # beside a loss's sums, each target's loss as it is logged, [N]
WITHOUT_Z_LOSS = "_without_z_loss"

Score = Callable[..., "Scored"]
# From fp32 logits [n, V], targets [n] and any other inputs, to named values [n], of which "loss" is minimised.
TokenLoss = Callable[..., Mapping[str, Tensor]]
# From a chunk of the targets, and whether a gradient is wanted, to the summed loss and its gradient in the logits.
_ChunkLoss = Callable[[slice, bool], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Transform:
    """What a model does to its output layer's result before the softmax."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    vocabulary: int | None = None  # any logits beyond this many are of padding

    @classmethod
    def of(cls, hf_config: HFConfig) -> "Transform":
        """Guesses from the usual field names. The start-up probe checks the guess."""
        fields = hf_config.get_text_config().to_dict()
        scale = (fields.get("logit_scale") or 1.0) / (fields.get("logits_scaling") or 1.0)
        return cls(scale, fields.get("final_logit_softcapping"))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.vocabulary:
            logits = logits[..., : self.vocabulary]
        if self.softcap:
            return torch.tanh(logits.float() * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        if self.scale != self.temperature:
            return logits.float() * (self.scale / self.temperature)
        return logits


class Scored(NamedTuple):
    """What logits [n, V] give for their n targets."""

    logprobs: Tensor
    gradient: Tensor | None  # of the negative log-probabilities, in the logits
    is_likeliest: Tensor | None  # whether each target is the model's first choice


def score_logits(
    logits: Tensor, targets: Tensor, transform: Transform, wants_gradient: bool, wants_accuracy: bool = False
) -> Scored:
    scores = transform(logits)
    is_likeliest = scores.argmax(-1) == targets if wants_accuracy else None
    logprobs = torch.log_softmax(scores, -1, dtype=torch.float32)
    picked = logprobs.gather(1, targets[:, None])
    if not wants_gradient:
        return Scored(picked.squeeze(1), None, is_likeliest)
    if torch.compiler.is_compiling():  # a comparison fuses with the rest, where a scatter would not
        gradient = logprobs.exp() - (torch.arange(scores.shape[1], device=logits.device) == targets[:, None]).float()
    else:
        gradient = logprobs.exp_().scatter_(1, targets[:, None], picked.expm1())
    if transform.softcap:
        gradient *= 1 - (scores * (transform.temperature / transform.softcap)).square()
    if transform.scale != transform.temperature:
        gradient *= transform.scale / transform.temperature
    gradient = gradient.to(logits.dtype)
    if transform.vocabulary:
        gradient = F.pad(gradient, (0, logits.shape[1] - transform.vocabulary))
    return Scored(picked.squeeze(1), gradient, is_likeliest)


@dataclass(frozen=True)
class Head:
    """An output layer's gathered weights, and the ways to run them on the hidden states [N, H] of N targets."""

    weight: Tensor  # [V, H]
    bias: Tensor | None
    transform: Transform
    chunk_targets: int
    score: Score = score_logits  # or its compiled form
    mixed_matmul: bool = False  # whether bf16 matmuls can add straight into an fp32 tensor

    def aligned(self) -> "Head":
        """Returns the head with rows of zeros added, if 8 doesn't divide their number: cuBLAS is far slower then."""
        vocabulary = len(self.weight)
        if vocabulary % 8 == 0:
            return self
        padding = -vocabulary % 8
        weight = F.pad(self.weight, (0, 0, 0, padding))
        bias = None if self.bias is None else F.pad(self.bias, (0, padding))
        return replace(self, weight=weight, bias=bias, transform=replace(self.transform, vocabulary=vocabulary))

    def cross_entropy_sums(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Returns the sums of what `cross_entropy` gives, in fewer passes than autograd would take."""
        hits, each = [hidden.new_zeros(0, dtype=torch.bool)], [hidden.new_zeros(0, dtype=torch.float32)]

        def chunk_loss(chunk: slice, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
            scored = self.chunk(hidden[chunk], targets[chunk], wants_gradient, wants_accuracy=True)
            assert scored.is_likeliest is not None
            hits.append(scored.is_likeliest)
            each.append(-scored.logprobs)
            return each[-1].sum(), scored.gradient

        loss = self._sum_over(split_evenly(len(hidden), self.chunk_targets), hidden, chunk_loss)
        return {"loss": loss, "token_accuracy": torch.cat(hits).sum(dtype=torch.float32), EACH: torch.cat(each)}

    def token_loss_sums(
        self, hidden: Tensor, targets: Tensor, loss: TokenLoss, inputs: Sequence["Tensor | TargetLogits"]
    ) -> dict[str, Tensor]:
        """Returns the sum of each value that `loss` gives. Autograd differentiates it, one chunk at a time."""
        sums: dict[str, Tensor] = {}
        each: list[Tensor] = []

        def chunk_loss(chunk: slice, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
            logits = F.linear(hidden[chunk], self.weight, self.bias).requires_grad_(wants_gradient)
            inputs_of_chunk = [values[chunk] for values in inputs]
            with torch.set_grad_enabled(wants_gradient):
                of_chunk = apply_token_loss(loss, self.transform(logits), targets[chunk], inputs_of_chunk)
            each.append(of_chunk.pop(EACH))
            for name, total in of_chunk.items():
                sums[name] = total.detach() + sums.get(name, 0.0)
            if not wants_gradient:
                return of_chunk["loss"], None
            return of_chunk["loss"].detach(), torch.autograd.grad(of_chunk["loss"], logits)[0]

        # Autograd keeps several fp32 copies of a chunk's logits, so these chunks are smaller.
        chunks = split_evenly(len(hidden), self.chunk_targets // 2)
        if not chunks:  # the caller still needs the names
            with torch.no_grad():
                chunk_loss(slice(0, 0), wants_gradient=False)
        total = self._sum_over(chunks, hidden, chunk_loss)
        return sums | {"loss": total, EACH: torch.cat(each)}

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Returns each target's log-probability."""
        apply: Callable[..., Tensor] = _Logprobs.apply
        return apply(hidden, self.weight, self.bias, targets, self, torch.is_grad_enabled())

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(F.linear(hidden, self.weight, self.bias)).float()

    def chunk(self, hidden: Tensor, targets: Tensor, wants_gradient: bool, wants_accuracy: bool = False) -> Scored:
        logits = F.linear(hidden, self.weight, self.bias)
        return self.score(logits, targets, self.transform, wants_gradient, wants_accuracy)

    def _sum_over(self, chunks: list[slice], hidden: Tensor, chunk_loss: _ChunkLoss) -> Tensor:
        apply: Callable[..., Tensor] = _LossSum.apply
        return apply(hidden, self.weight, self.bias, self, chunks, chunk_loss, torch.is_grad_enabled())


@dataclass(frozen=True)
class TargetLogits:
    """A frozen model's logits for a batch's targets. Only the rows that are asked for are ever computed."""

    states: Tensor  # the hidden states, or with no `head` the logits themselves
    head: Head | None

    @torch.no_grad()
    def __getitem__(self, chunk: slice) -> Tensor:
        if self.head is None:
            return self.states[chunk].float()
        return self.head.logits(self.states[chunk])


def cross_entropy(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The token loss of language modelling."""
    return {"loss": F.cross_entropy(logits, targets, reduction="none"), "token_accuracy": logits.argmax(-1) == targets}


def apply_token_loss(loss: TokenLoss, logits: Tensor, targets: Tensor, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Calls a user's loss, and sums its values."""
    values = loss(logits.float(), targets, *inputs)
    check_token_values(values, targets)
    each = values.get(WITHOUT_Z_LOSS, values["loss"]).detach()
    return {name: value.sum(dtype=torch.float32) for name, value in values.items()} | {EACH: each}


def check_token_values(values: object, targets: Tensor) -> None:
    """Refuses all but a value for each target. A mean that a loss took itself would depend on the layout."""
    if not isinstance(values, Mapping) or "loss" not in values:
        raise UserError('A token loss returns a dict, such as {"loss": losses}, with one value for each target.')
    for name, value in values.items():
        shape = getattr(value, "shape", ())
        if shape != targets.shape:
            raise UserError(
                f"A token loss gave {name} of shape {list(shape)} for {len(targets)} targets. Return one value for "
                'each target, as with reduction="none".'
            )


def split_evenly(length: int, most: int) -> list[slice]:
    """Makes chunks of equal size, since a small last one would cost a whole pass over the weights for little."""
    count = math.ceil(length / most)
    edges = [length * number // count for number in range(count)]
    return [slice(start, stop) for start, stop in itertools.pairwise([*edges, length])]


class _HeadGradients:
    """Sums the gradients of the head's weight and bias over chunks, in fp32."""

    def __init__(self, head: Head, needs_weight: bool, needs_bias: bool) -> None:
        self.head, self.needs_weight = head, needs_weight
        self.weight: Tensor | None = None
        self.bias = torch.zeros(len(head.weight), device=head.weight.device) if needs_bias else None

    def add(self, gradient: Tensor, hidden: Tensor, row_scale: Tensor | None = None) -> None:
        """Adds a chunk, given the gradient in its logits. `row_scale` [n, 1] is a factor for each target."""
        if self.bias is not None:
            self.bias += (gradient if row_scale is None else gradient * row_scale).sum(0, dtype=torch.float32)
        if not self.needs_weight:
            return
        if row_scale is not None:
            hidden = (hidden * row_scale).to(hidden.dtype)
        if self.weight is None and self.head.mixed_matmul:
            self.weight = torch.mm(gradient.T, hidden, out_dtype=torch.float32)
        elif self.weight is None:
            self.weight = (gradient.T @ hidden).float()
        elif self.head.mixed_matmul:
            torch.addmm(self.weight, gradient.T, hidden, out_dtype=torch.float32, out=self.weight)
        elif hidden.dtype == torch.float32:
            self.weight.addmm_(gradient.T, hidden)
        else:
            self.weight += gradient.T @ hidden

    def result(self) -> tuple[Tensor | None, Tensor | None]:
        """A batch with no targets gives zeros: every rank must have a gradient to reduce."""
        if self.needs_weight and self.weight is None:
            self.weight = torch.zeros_like(self.head.weight)
        return self.weight, self.bias


class _LossSum(torch.autograd.Function):
    """A loss that is summed over chunks. Its gradient is formed in the forward pass, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        chunks: list[slice],
        chunk_loss: _ChunkLoss,
        wants_gradient: bool,
    ) -> Tensor:
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        head_gradients = _HeadGradients(head, needs_weight and wants_gradient, needs_bias and wants_gradient)
        hidden_gradient = torch.empty_like(hidden)
        total = torch.zeros((), device=hidden.device)
        for chunk in chunks:
            loss, gradient = chunk_loss(chunk, wants_gradient)
            total += loss
            if gradient is not None:
                torch.mm(gradient, weight, out=hidden_gradient[chunk])
                head_gradients.add(gradient, hidden[chunk])
            del gradient  # before the next chunk makes its own
        ctx.gradients = (hidden_gradient, *head_gradients.result())
        ctx.dtype = weight.dtype
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        assert ctx.gradients, "the head frees its gradients in the first backward pass, so a loss can have only one"
        gradients, ctx.gradients = ctx.gradients, None
        hidden, weight, bias = (_scaled(gradient, scale, ctx.dtype) for gradient in gradients)
        return hidden, weight, bias, None, None, None, None


def _scaled(gradient: Tensor | None, scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Scales and casts in one pass over what may be the model's largest tensor."""
    if gradient is None:
        return None
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


class _Logprobs(torch.autograd.Function):
    """Log-probabilities, each of which gets its own factor in the backward pass.

    A factor only scales a row of the hidden states' gradient, so that gradient is formed at once. The weight's needs
    the softmax again: the last chunk's is kept, and the others' are recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, wants_gradient: bool
    ) -> Tensor:
        logprobs = torch.zeros(len(hidden), device=hidden.device)
        hidden_gradient = torch.empty_like(hidden)
        gradient = None
        for chunk in split_evenly(len(hidden), head.chunk_targets):
            del gradient  # before this chunk makes its own
            logprobs[chunk], gradient, _ = head.chunk(hidden[chunk], targets[chunk], wants_gradient)
            if gradient is not None:
                torch.mm(gradient, weight, out=hidden_gradient[chunk])
        head_trains = any(ctx.needs_input_grad[1:3])
        ctx.head = head
        ctx.last_gradient = gradient if head_trains else None
        ctx.save_for_backward(hidden, targets, hidden_gradient)
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, hidden_gradient = ctx.saved_tensors
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        factors = -upstream[:, None]
        head_gradients = _HeadGradients(ctx.head, needs_weight, needs_bias)
        if needs_weight or needs_bias:
            gradient, ctx.last_gradient = ctx.last_gradient, None
            for chunk in reversed(split_evenly(len(hidden), ctx.head.chunk_targets)):
                if gradient is None:
                    gradient = ctx.head.chunk(hidden[chunk], targets[chunk], True).gradient
                head_gradients.add(gradient, hidden[chunk], factors[chunk])
                gradient = None
        return (hidden_gradient * factors).to(hidden.dtype), *head_gradients.result(), None, None, None
