"""Balances rows of unequal length over ranks, so that no rank waits long for another."""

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
    batches = _fill_micro_batches(lengths, sizes, room, ranks)
    batches.sort(key=lambda batch: batch.tokens, reverse=True)

    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number, batch in enumerate(batches):
        sweep, rank = divmod(number, ranks)
        if sweep % 2:  # every other sweep runs backwards, or rank 0 would always get the heaviest
            rank = ranks - 1 - rank
        by_rank[rank].append(batch.rows)
    return by_rank


def _fill_micro_batches(lengths: Sequence[int], sizes: Sequence[int], room: int, ranks: int) -> list[_MicroBatch]:
    """Puts each row, largest first, into the micro-batch with the fewest tokens that has room for it."""
    batches_per_rank = math.ceil(sum(sizes) / (room * ranks))
    batches = [_MicroBatch(room) for _ in range(batches_per_rank * ranks)]
    largest_first = sorted(range(len(lengths)), key=lambda row: (-sizes[row], -lengths[row]))
    for row in largest_first:
        with_room = [batch for batch in batches if batch.room >= sizes[row]]
        if with_room:
            lightest = min(with_room, key=lambda batch: batch.tokens)
        else:
            lightest = _MicroBatch(room)
            batches.append(lightest)
        lightest.rows.append(row)
        lightest.room -= sizes[row]
        lightest.tokens += lengths[row]
    return [batch for batch in batches if batch.rows]
