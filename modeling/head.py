"""The output head, run on targets only and in chunks, so that no tokens x vocabulary tensor exists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.modeling.hf_config import HFConfig

CHUNK_TARGETS = {"cpu": 512, "cuda": 2048}

Score = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Transform:
    """What stands between a head's product and the softmax."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, hf_config: HFConfig) -> "Transform":
        """A guess from the usual field names, which the start-up probe checks."""
        fields = hf_config.get_text_config().to_dict()
        scale = (fields.get("logit_scale") or 1.0) / (fields.get("logits_scaling") or 1.0)
        return cls(scale, fields.get("final_logit_softcapping"))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return torch.tanh(logits.float() * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits.float() * (self.scale / self.temperature)


def score_logits(
    logits: Tensor, targets: Tensor, transform: Transform, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """For logits [n, V]: the targets' log-probabilities, and the gradient of their negative."""
    scores = transform(logits)
    logprobs = torch.log_softmax(scores, -1, dtype=torch.float32)
    picked = logprobs.gather(1, targets[:, None])
    if not wants_gradient:
        return picked.squeeze(1), None
    if torch.compiler.is_compiling():  # a comparison fuses with the rest, where a scatter would not
        gradient = logprobs.exp() - (torch.arange(logits.shape[1], device=logits.device) == targets[:, None]).float()
    else:
        gradient = logprobs.exp_().scatter_(1, targets[:, None], picked.expm1())
    if transform.softcap:
        gradient *= 1 - (scores * (transform.temperature / transform.softcap)).square()
    if transform.scale != transform.temperature:
        gradient *= transform.scale / transform.temperature
    return picked.squeeze(1), gradient.to(logits.dtype)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [V, H]
    bias: Tensor | None
    transform: Transform
    chunk_targets: int
    score: Score = score_logits  # or its compiled form
    mixed_matmul: bool = False  # whether bf16 matmuls can add straight into an fp32 tensor

    def loss_sum(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy, summed. Its gradient is formed in the same pass, so nothing is computed twice."""
        apply: Callable[..., Tensor] = _LossSum.apply
        return apply(hidden, self.weight, self.bias, targets, self, torch.is_grad_enabled())

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _Logprobs.apply
        return apply(hidden, self.weight, self.bias, targets, self, torch.is_grad_enabled())

    def chunk(self, hidden: Tensor, targets: Tensor, wants_gradient: bool) -> Any:
        return self.score(F.linear(hidden, self.weight, self.bias), targets, self.transform, wants_gradient)

    def chunks(self, length: int) -> list[slice]:
        """Of equal size, since a small last one would cost a whole pass over the weights for little."""
        count = -(-length // self.chunk_targets)
        return [slice(length * number // count, length * (number + 1) // count) for number in range(count)]


def mixed_matmul_works(device: torch.device) -> bool:
    """Only some builds of torch can add a bf16 matmul into an fp32 tensor. Small whole numbers make the test exact."""
    matrix = (torch.arange(64 * 64, device=device).view(64, 64) % 7).bfloat16()
    try:
        total = torch.mm(matrix.T, matrix, out_dtype=torch.float32)
        torch.addmm(total, matrix.T, matrix, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return torch.equal(total, 2 * matrix.T.float() @ matrix.float())


class _HeadGradients:
    """Sums the gradients of the head's weight and bias over chunks, in fp32."""

    def __init__(self, head: Head, needed: tuple[bool, ...]) -> None:
        self.head, self.needs_weight, self.needs_bias = head, *needed
        self.weight: Tensor | None = None
        self.bias = torch.zeros(len(head.weight), device=head.weight.device) if self.needs_bias else None

    def add(self, gradient: Tensor, hidden: Tensor, row_scale: Tensor | None = None) -> None:
        if self.bias is not None:
            self.bias += gradient.sum(0, dtype=torch.float32) if row_scale is None else (gradient * row_scale).sum(0)
        if not self.needs_weight:
            return
        hidden = hidden if row_scale is None else (hidden * row_scale).to(hidden.dtype)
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
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, head: Head, learns: bool
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        to_hidden = torch.empty_like(hidden)
        to_head = _HeadGradients(head, ctx.needs_input_grad[1:3] if learns else (False, False))
        for rows in head.chunks(len(hidden)):
            logprobs, gradient = head.chunk(hidden[rows], targets[rows], learns)
            total -= logprobs.sum()
            if learns:
                torch.mm(gradient, weight, out=to_hidden[rows])
                to_head.add(gradient, hidden[rows])
            del gradient  # before the next chunk makes its own
        ctx.gradients, ctx.dtype = (to_hidden, *to_head.result()), weight.dtype
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(_scaled(gradient, scale, ctx.dtype) for gradient in gradients), None, None, None


def _scaled(gradient: Tensor | None, scale: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Scales and casts in one pass over what may be the model's largest tensor."""
    if gradient is None:
        return None
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


class _Logprobs(torch.autograd.Function):
    """Each target gets its own factor later. That only scales a row of the hidden state's gradient, which is
    therefore formed at once. The weight's needs the softmax again: the last chunk's is kept, the others' recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, head: Head, learns: bool
    ) -> Tensor:
        logprobs = torch.zeros(len(hidden), device=hidden.device)
        to_hidden, gradient = torch.empty_like(hidden), None
        for rows in head.chunks(len(hidden)):
            del gradient
            logprobs[rows], gradient = head.chunk(hidden[rows], targets[rows], learns)
            if learns:
                torch.mm(gradient, weight, out=to_hidden[rows])
        ctx.head, ctx.last = head, gradient if any(ctx.needs_input_grad[1:3]) else None
        ctx.save_for_backward(hidden, targets, to_hidden)
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, to_hidden = ctx.saved_tensors
        factors = -upstream[:, None]
        to_head = _HeadGradients(ctx.head, ctx.needs_input_grad[1:3])
        for rows in reversed(ctx.head.chunks(len(hidden))) if any(ctx.needs_input_grad[1:3]) else ():
            gradient = ctx.head.chunk(hidden[rows], targets[rows], True)[1] if ctx.last is None else ctx.last
            to_head.add(gradient, hidden[rows], factors[rows])
            gradient = ctx.last = None
        return (to_hidden * factors).to(hidden.dtype), *to_head.result(), None, None, None
