"""Dealing rows of unequal length to ranks, so that none waits long for another."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class _MicroBatch:
    room: int
    tokens: int = 0
    rows: list[int] = field(default_factory=list)


def balance_by_length(lengths: Sequence[int], sizes: Sequence[int], room: int, ranks: int) -> list[list[list[int]]]:
    """For each rank its micro-batches, as the numbers of their rows. The `sizes` in one add up to at most `room`.

    Sharded ranks meet in every layer, so micro-batches that run together should be alike, as well as the ranks' sums.
    """
    batches = [_MicroBatch(room) for _ in range(-(-sum(sizes) // (room * ranks)) * ranks)]
    for row in sorted(range(len(lengths)), key=lambda row: (-sizes[row], -lengths[row])):
        lightest = min((x for x in batches if x.room >= sizes[row]), key=lambda x: x.tokens, default=None)
        if lightest is None:
            batches.append(lightest := _MicroBatch(room))
        lightest.rows.append(row)
        lightest.room -= sizes[row]
        lightest.tokens += lengths[row]
    hands: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number, batch in enumerate(sorted((x for x in batches if x.rows), key=lambda x: -x.tokens)):
        turn, seat = divmod(number, ranks)
        hands[-1 - seat if turn % 2 else seat].append(batch.rows)  # to and fro
    return hands
