"""From a step's packed rows to its micro-batches, with the work balanced and the ranks agreed on their number."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial

from isotrain.configs.errors import UserError
from isotrain.configs.schema import Config
from isotrain.data.balancing import balance_by_length, fill_micro_batches
from isotrain.data.batch import Batch, Sample, collate, join
from isotrain.data.grouping import group_by_length, padded_size
from isotrain.modeling.model import Model
from isotrain.parallel.bitwise import Item, Partitioner
from isotrain.parallel.collectives import ObjectGatherer, Reducer
from isotrain.training.metrics import without_internal

PackedRows = Sequence[Sequence[Sample]]
Totals = dict[str, int]


class Batcher:
    """Makes micro-batches that all of `models` can run.

    A packed row counts as 1 towards `train.micro_batch_size`, unless a method is given other `sizes`. A micro-batch
    has at most `longest` tokens, which is the length that `train.pad_to_length` pads it to.
    """

    def __init__(self, config: Config, models: Sequence[Model], longest: int) -> None:
        self.models = models
        self.mesh = models[0].mesh
        self.micro_batch_size = config.train.micro_batch_size
        self.isolates_documents = config.data.isolate_documents
        self.padded_length = longest if config.train.pad_to_length else 0
        self.reducer = Reducer(self.mesh.world)
        self.gatherer = None
        if self.mesh.balancing_group is not None:
            self.gatherer = ObjectGatherer(self.mesh.balancing_group)
        self.partitioner = Partitioner(self.mesh.world) if config.train.bitwise else None

    def collate(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[Batch]:
        """Makes micro-batches of this rank's own rows, in their order. It never talks to other ranks."""
        return [self._batch(part) for part in self._lay_out(rows, sizes)]

    def _lay_out(self, rows: PackedRows, sizes: Sequence[int] | None = None) -> list[PackedRows]:
        """Returns the rows of each micro-batch."""
        if not self.isolates_documents:
            rows = [[join(row)] if len(row) > 1 else row for row in rows]
        parts = self._split(rows, sizes or [1] * len(rows))
        if self._packs():
            return parts

        # A padded batch takes no more room than the largest micro-batch would, had it been packed.
        token_budget = 0
        if all(model.path.pads for model in self.models):
            for part in parts:
                token_budget = max(token_budget, sum(map(padded_size, itertools.chain(*part))))
        groups = group_by_length(list(itertools.chain(*rows)), token_budget)
        return [[[sample] for sample in group] for group in groups]

    def balance(
        self, rows: PackedRows, sizes: Sequence[int] | None = None, numbers: Sequence[int] | None = None
    ) -> list[Batch]:
        """Like `collate`, after ranks have pooled their rows and taken about as many tokens each.

        A group of nearby ranks does so, or under `train.bitwise` all, given each row's number in the whole step.
        """
        if self.partitioner and numbers is not None:
            return self._cut_from_whole_step(self.partitioner, rows, numbers, sizes or [1] * len(rows))
        if self.gatherer is None:
            return self.collate(rows, sizes)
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

    def _cut_from_whole_step(
        self, partitioner: Partitioner, rows: PackedRows, numbers: Sequence[int], sizes: Sequence[int]
    ) -> list[Batch]:
        items = []
        for row, number, size in zip(rows, numbers, sizes, strict=True):
            items.append(Item((number,), row, sum(map(len, row)), size))
        parts = partitioner.divide(items, partial(fill_micro_batches, room=self.micro_batch_size))

        items = []
        for number, part in parts.items():
            items += [Item((number, index), piece) for index, piece in enumerate(self._lay_out(part))]
        if self._packs():
            pieces = {item.key[0]: [item.content] for item in items}
        else:  # each part has become several padded batches, which must take their turns too
            pieces = partitioner.in_runs(items, 1)
        return [dataclasses.replace(self._batch(piece), number=number) for number, (piece,) in pieces.items()]

    def synchronize(
        self, batches: list[Batch], counts: Mapping[str, int], at_least: int = 0, error: UserError | None = None
    ) -> tuple[list[Batch], Totals]:
        """Agrees with all other ranks on a step, in one collective. If any rank passes an `error`, all raise it.

        Returns the batches, and `counts` summed over the ranks. Each batch gets those as its `totals`, apart from
        names that start with an underscore. Ranks with fewer batches than others get dummy ones, so that all go
        through the sharded layers equally often.
        """
        sums = counts if self.mesh.is_first_in_sequence_group else {}
        maxima = {"_batches": max(len(batches), at_least), "_has_error": error is not None}
        reduced = self.reducer.reduce(sums, maxima)
        if reduced.pop("_has_error"):
            raise UserError(self.mesh.world.first(str(error) if error else None))

        missing = int(reduced.pop("_batches")) - len(batches)
        batches = batches + [self._batch([]) for _ in range(missing)]
        totals = {name: int(total) if total.is_integer() else total for name, total in reduced.items()}
        for batch in batches:
            batch.totals = without_internal(totals)
        return batches, totals

    def _split(self, rows: PackedRows, sizes: Sequence[int]) -> list[PackedRows]:
        parts: list[list[Sequence[Sample]]] = []
        filled = math.inf
        for row, size in zip(rows, sizes, strict=True):
            if filled + size > self.micro_batch_size:
                parts.append([])
                filled = 0
            parts[-1].append(row)
            filled += size
        return list(parts)

    def _packs(self) -> bool:
        return all(model.path.packs for model in self.models)

    def _batch(self, rows: PackedRows) -> Batch:
        length = self.padded_length if self._packs() else 0
        return collate(rows, length, multiple=self.mesh.sequence_size)
