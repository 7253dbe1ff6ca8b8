"""`train.bitwise` in the loop: the same micro-batches and metrics on any ranks, and the weights' fingerprint."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from isotrain.configs.schema import Config, TrainConfig
from isotrain.data.batch import Batch, PackedRows
from isotrain.modeling.model import Model
from isotrain.parallel.options.bitwise import Item, Partitioner, fingerprint, from_terms, to_terms
from isotrain.parallel.sharding import reshard
from isotrain.parallel.world import World, upload
from isotrain.training.loader import Batcher
from isotrain.training.metrics import Metrics, Number
from isotrain.training.options.balancing import fill_micro_batches


class WholeStepBatcher(Batcher):
    """Cuts the same micro-batches from the whole step on any number of ranks."""

    def __init__(self, config: Config, models: Sequence[Model], longest: int) -> None:
        super().__init__(config, models, longest)
        self.partitioner = Partitioner(self.mesh.world)

    def balance(self, rows: PackedRows, sizes: Sequence[int] | None = None, numbers: Sequence[int] = ()) -> list[Batch]:
        items = []
        for row, number, size in zip(rows, numbers, sizes or [1] * len(rows), strict=True):
            items.append(Item((number,), row, sum(map(len, row)), size))
        parts = self.partitioner.divide(items, partial(fill_micro_batches, room=self.micro_batch_size))

        items = []
        for number, part in parts.items():
            items += [Item((number, index), piece) for index, piece in enumerate(self._lay_out(part))]
        if self._packs():
            pieces = {item.key[0]: [item.content] for item in items}
        else:  # each part has become several padded batches, which must take their turns too
            pieces = self.partitioner.in_runs(items, 1)
        return [dataclasses.replace(self._batch(piece), number=number) for number, (piece,) in pieces.items()]


class ExactMetrics(Metrics):
    """Its sums don't round until the end, so it doesn't matter which rank adds which part, or when."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.device = world.device

    def _add_to(self, key: tuple[str, str], value: Number) -> None:
        super()._add_to(key, upload(to_terms(torch.as_tensor(value, dtype=torch.float64)), self.device))

    def _exchange(self) -> dict[tuple[str, str], Any]:
        totals = super()._exchange()  # sums come back as arrays of terms, and maxima as numbers
        return totals | {key: from_terms(total) for key, total in totals.items() if isinstance(total, np.ndarray)}


def fingerprint_weights(model: Model, config: TrainConfig) -> str:
    """Hashes all that trains. Every rank calls this."""
    reshard(model)
    trained = {name: weight for name, weight in model.lm.named_parameters() if weight.requires_grad}
    if model.routers and config.router_bias_rate and model.world.is_main:  # every rank has all of each bias
        trained |= {name: model.lm.get_buffer(name) for name in model.routers.biases.values()}
    return fingerprint(trained, model.mesh)
