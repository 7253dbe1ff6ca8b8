"""Micro-batches of rows that differ in length: shared evenly among ranks, or padded for a model that can't pack."""

import itertools
from collections.abc import Sequence

from isotrain.configs.schema import Config
from isotrain.data.batch import Batch, Sample
from isotrain.data.options.balancing import balance_by_length, group_by_length, padded_size
from isotrain.modeling.model import Model
from isotrain.parallel.options.gatherer import ObjectGatherer
from isotrain.training.loader import Batcher, PackedRows


def padded_batches(parts: list[PackedRows], can_pad: bool) -> list[PackedRows]:
    """Regroups the samples of micro-batches by length. None takes more room than the largest would have, packed."""
    samples = [list(itertools.chain(*part)) for part in parts]
    token_budget = max((sum(map(padded_size, of_part)) for of_part in samples), default=0) if can_pad else 0
    groups = group_by_length(list(itertools.chain(*samples)), token_budget)
    return [[[sample] for sample in group] for group in groups]


class BalancingBatcher(Batcher):
    """A group of nearby ranks pool their rows, and take about as many tokens each."""

    def __init__(self, config: Config, models: Sequence[Model], longest: int) -> None:
        super().__init__(config, models, longest)
        assert self.mesh.balancing_group is not None
        self.gatherer = ObjectGatherer(self.mesh.balancing_group)

    def balance(self, rows: PackedRows, sizes: Sequence[int] | None = None, numbers: Sequence[int] = ()) -> list[Batch]:
        pooled_rows: list[Sequence[Sample]] = []
        pooled_sizes: list[int] = []
        for rows_of_rank, sizes_of_rank in self.gatherer.gather((rows, sizes or [1] * len(rows))):
            pooled_rows += rows_of_rank
            pooled_sizes += sizes_of_rank

        group = self.gatherer.group
        lengths = [sum(map(len, row)) for row in pooled_rows]
        assignments = balance_by_length(lengths, pooled_sizes, self.micro_batch_size, group.size())
        batches = []
        for indices in assignments[group.rank()]:
            batches += self.collate([pooled_rows[index] for index in indices])
        return batches
