"""Shares rows that differ in length evenly among micro-batches and ranks."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from isotrain.configs.schema import Config
from isotrain.data.batch import Batch, PackedRows, Sample
from isotrain.modeling.model import Model
from isotrain.parallel.collectives import ObjectGatherer
from isotrain.training.loader import Batcher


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


@dataclass
class _MicroBatch:
    """A micro-batch that is being filled."""

    room: int  # what is left of it, in the measure of `sizes`
    tokens: int = 0
    rows: list[int] = field(default_factory=list)


def balance_by_length(lengths: Sequence[int], sizes: Sequence[int], room: int, ranks: int) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of row numbers. The `sizes` in one add up to at most `room`.

    Sharded ranks meet in every layer, so micro-batches that run together should hold about as many tokens, and so
    should the ranks in all.
    """
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number, rows in enumerate(fill_micro_batches(lengths, sizes, room, multiple=ranks)):
        sweep, rank = divmod(number, ranks)
        if sweep % 2:  # every other sweep runs backwards, or rank 0 would always get the heaviest
            rank = ranks - 1 - rank
        by_rank[rank].append(rows)
    return by_rank


def fill_micro_batches(lengths: Sequence[int], sizes: Sequence[int], room: int, multiple: int = 1) -> list[list[int]]:
    """Returns the row numbers of each micro-batch, heaviest first. It aims for a `multiple` of micro-batches.

    Each row, largest first, goes into the micro-batch with the fewest tokens that has room for it.
    """
    batches = [_MicroBatch(room) for _ in range(math.ceil(sum(sizes) / (room * multiple)) * multiple)]
    largest_first = sorted(range(len(lengths)), key=lambda row: (-sizes[row], -lengths[row]))
    for size, rows in itertools.groupby(largest_first, key=sizes.__getitem__):
        with_room = [(batch.tokens, number) for number, batch in enumerate(batches) if batch.room >= size]
        heapq.heapify(with_room)
        for row in rows:
            if with_room:
                _, number = heapq.heappop(with_room)
            else:
                number = len(batches)
                batches.append(_MicroBatch(room))
            lightest = batches[number]
            lightest.rows.append(row)
            lightest.room -= size
            lightest.tokens += lengths[row]
            if lightest.room >= size:
                heapq.heappush(with_room, (lightest.tokens, number))
    batches.sort(key=lambda batch: batch.tokens, reverse=True)
    return [batch.rows for batch in batches if batch.rows]
