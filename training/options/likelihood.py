"""The evaluation's scores that compare across tokenizers: bits per byte, and the accuracy on `data.eval_tasks`."""

import inspect
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.configs.schema import Config
from isotrain.data.batch import Batch, Sample, collate
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.head import EACH
from isotrain.modeling.model import Model
from isotrain.modeling.options.padded import group_by_length
from isotrain.parallel.world import upload
from isotrain.training.edges.step_end import Stopped
from isotrain.training.metrics import Metric, metrics_for
from isotrain.training.objectives import Objective, language_model, sum_by_sequence
from isotrain.training.options.balancing import fill_micro_batches

if TYPE_CHECKING:
    from isotrain.data.options.eval_tasks import Task


class BitsPerByte:
    """Divides the targets' cross-entropy by the bytes of their text. A special token has none, and is left out."""

    def __init__(self, model: Model, objective: Objective, tokenizer: TextTokenizer) -> None:
        self.model, self.backend = model, tokenizer.backend
        self.is_cross_entropy = (inspect.unwrap(objective) if model.is_bitwise else objective) is language_model
        self.is_byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.sizes = np.zeros(vocab_size(model.lm.config), np.int64)
        self.decodable = np.arange(len(self.sizes))
        for token, number in self.backend.get_vocab(with_added_tokens=False).items():
            self.sizes[number] = len(token)  # a byte-level token has a character for each byte
            if not self.is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", token):  # it may be a part of a character
                self.decodable[number] = self.backend.token_to_id("<0x41>") or number
        for number, added in self.backend.get_added_tokens_decoder().items():
            self.sizes[number] = 0 if added.special else len(added.content.encode())

    def measure(self, batch: Batch) -> dict[str, Metric]:
        """Every rank calls this. It follows the objective, and after any but the stock one takes another pass."""
        if self.is_cross_entropy:
            nats = _each_loss(self.model, batch)
        else:
            nats = -self.model.logprobs(batch)
        if not self.model.mesh.is_first_in_sequence_group:
            return {}
        is_text = torch.from_numpy(self.sizes)[batch.targets] > 0
        bits = torch.where(upload(is_text, nats.device), nats, 0).sum(dtype=torch.float64) / math.log(2)
        return {"bits_per_byte": Metric(bits, count=self._count_bytes(batch))}

    def _count_bytes(self, batch: Batch) -> int:
        if self.is_byte_level:
            return int(self.sizes[batch.targets.numpy()].sum())
        sequences = torch.from_numpy(self.decodable)[batch.targets].split(batch.sequences.bincount().tolist())
        return sum(len(text.encode()) for text in self.backend.decode_batch([ids.tolist() for ids in sequences]))


def _each_loss(model: Model, batch: Batch) -> Tensor:
    """Returns the loss that the last pass left for each target, of which a rank has a part under Ulysses."""
    tokens = torch.arange(len(batch.input_ids))
    _, own = model.own_tokens.select(model.own_tokens.of(tokens), batch.predicted_from)
    return model.own_tokens.assemble(batch.memo[EACH], own, len(batch.targets))


class Tasks:
    """Scores each task's questions. They make the same micro-batches on any layout, which the ranks take in turn."""

    def __init__(self, model: Model, tasks: dict[str, "Task"], config: Config) -> None:
        if not (model.path.packs or model.path.pads):
            raise UserError(f"{model.lm.config.model_type} can't score choices side by side. Unset data.eval_tasks.")
        self.model = model
        budget = config.train.micro_batch_size * config.data.max_seq_len
        self.micro_batches = {name: self._own_share(task.questions, budget) for name, task in tasks.items()}

    def _own_share(self, questions: list[Sample], budget: int) -> list[list[Sample]]:
        mesh, lengths = self.model.mesh, list(map(len, questions))
        if self.model.path.packs:
            groups = [[questions[row] for row in rows] for rows in fill_micro_batches(lengths, lengths, budget)]
        else:
            groups = group_by_length(questions, budget)
        groups += [[]] * (-len(groups) % mesh.data_size)  # dummy batches
        return groups[mesh.data_rank :: mesh.data_size]

    def evaluate(self, must_stop: Callable[[], bool]) -> dict[str, float]:
        """Returns each task's accuracy. Every rank calls this."""
        model, metrics = self.model, metrics_for(self.model)
        for name, micro_batches in self.micro_batches.items():
            for questions in micro_batches:
                if must_stop():
                    raise Stopped
                right = self._count_right(collate([questions], multiple=model.mesh.sequence_size))
                if model.mesh.is_first_in_sequence_group:
                    metrics.add({f"eval_task/{name}": Metric(right, count=len(questions))})
        return metrics.reduce()

    def _count_right(self, batch: Batch) -> int:
        """Of several choices, the likeliest must be the right one. A last word must be what greedy decoding gives."""
        has_choices = [question.extra is not None for question in batch.samples for _ in question.children]
        with torch.compiler.set_stance("force_eager"):  # the blocks may be compiled for rows that share no prompt
            self.model.token_loss_sums(batch, _cost, [torch.tensor(has_choices, dtype=torch.bool)[batch.sequences]])
        costs = sum_by_sequence(_each_loss(self.model, batch).double(), batch).cpu()
        right = 0
        for question, own in zip(batch.samples, costs.split([len(x.children) for x in batch.samples]), strict=True):
            is_right = own[0] == 0 if question.extra is None else own.argmin() == question.extra
            right += bool(is_right and not own.isnan().any())
        return right


def _cost(logits: Tensor, targets: Tensor, has_choices: Tensor) -> dict[str, Tensor]:
    misses = (logits.argmax(-1) != targets).float()
    return {"loss": torch.where(has_choices, F.cross_entropy(logits, targets, reduction="none"), misses)}
