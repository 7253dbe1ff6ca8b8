"""The objective of distillation."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.configs.options.tasks import DistillOptions
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.training.objectives import Result, token_loss


def distill(options: DistillOptions, teacher: Model, model: Model, batch: Batch) -> Result:
    """The student learns the teacher's whole distribution over each target.

    The loss is KL(teacher, student) times the temperature squared, plus a multiple of the cross-entropy on the data.
    """
    return token_loss(model, batch, partial(_kl_losses, options), teacher.target_logits(batch))


def _kl_losses(options: DistillOptions, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> dict[str, Tensor]:
    # Models with one tokenizer may still pad their vocabularies to different sizes. The teacher's distribution is over
    # the tokens that both have, and the student's over all of its own.
    shared = min(logits.shape[-1], teacher_logits.shape[-1])
    teacher_logprobs = F.log_softmax(teacher_logits[:, :shared] / options.temperature, dim=-1)
    logprobs = F.log_softmax(logits / options.temperature, dim=-1)[:, :shared]
    kl = torch.linalg.vecdot(teacher_logprobs.exp(), teacher_logprobs - logprobs)

    # The temperature shrinks the gradient by its square, which this factor undoes.
    loss = kl * options.temperature**2
    if options.sft_weight:
        cross_entropy = F.cross_entropy(logits, targets, reduction="none")
        loss = loss + options.sft_weight * cross_entropy
    else:  # only to log it
        cross_entropy = F.cross_entropy(logits.detach(), targets, reduction="none")
    is_likeliest = logits.argmax(-1) == targets
    return {"loss": loss, "teacher_kl": kl, "cross_entropy": cross_entropy, "token_accuracy": is_likeliest}
