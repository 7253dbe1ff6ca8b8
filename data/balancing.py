"""Balances rows of unequal length over ranks, so that no rank waits long for another."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field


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
