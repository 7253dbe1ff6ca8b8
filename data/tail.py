"""Keeps steps full at the end of the data, where some lanes have run dry and others still have rows."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from isotrain.data.ranks import OneRank, Ranks
from isotrain.data.reader import even_share
from isotrain.data.stream import Step, Stream, Turn

log = logging.getLogger(__name__)

# A step may lack one row in this many. Topping it up would cost some ranks a micro-batch more, for little gain.
_SLACK = 32


class _Report(NamedTuple):
    """What a rank tells the others about its part of a step."""

    first_lane: int
    live_lanes: int  # those that have more rows
    rows: int
    samples: int


class Tail:
    """Takes further packed rows from the lanes that have any, by a rule that doesn't depend on who runs them.

    `rounds` are the stream's steps, which may be made ahead. Turns that aren't used at once wait here.
    """

    def __init__(self, stream: Stream, rounds: Iterator[Step], ranks: Ranks) -> None:
        self.mine = stream.mine
        self.lane_count = stream.context.lane_count
        self.is_enabled = stream.context.tops_up
        self.rounds = rounds
        self.ranks = ranks
        self.waiting: dict[int, deque[Turn]] = {lane: deque() for lane in self.mine}
        self.has_begun = False

    def next_round(self) -> Step:
        """Returns one turn of each lane. Once the tail has begun, every step must start from this."""
        return Step(self._take(lane) for lane in self.mine)

    def is_short(self, rows: int) -> bool:
        """Says whether a step with this many packed rows, over all ranks, is to be topped up."""
        return self.is_enabled and rows < self.lane_count - self.lane_count // _SLACK

    def top_up(self, step: Step) -> None:
        """Adds packed rows until the step is full or the data ends. Every rank calls this."""
        extra_rows: Counter[int] = Counter()  # by lane
        while True:
            live = [lane for lane, turn in step.last_turns.items() if turn.has_more]
            report = _Report(self.mine.start, len(live), len(step.rows), len(step.taken))
            reports = set(self.ranks.gather(report))  # the ranks of a sequence group have the same lanes
            all_live = sum(other.live_lanes for other in reports)
            rows = sum(other.rows for other in reports)
            if not all_live or not self.is_short(rows):
                return
            if not self.has_begun:
                log.info("Some lanes have run out of rows, so others now give several a step, unlike in data.order 1.")
                self.has_begun = True

            # The missing rows are spread evenly over the live lanes, from a start that differs from step to step.
            live_before = sum(other.live_lanes for other in reports if other.first_lane < self.mine.start)
            start = live_before + sum(other.samples for other in reports)
            with self.ranks.sync_errors():
                for index, lane in enumerate(live, start):
                    wanted = even_share(self.lane_count - rows, index % all_live, all_live)
                    while wanted and step.last_turns[lane].has_more:
                        wanted -= 1
                        extra_rows[lane] += 1
                        step.add(self._take(lane), number=lane + extra_rows[lane] * self.lane_count)

    def _take(self, lane: int) -> Turn:
        if not self.waiting[lane]:
            for turn in next(self.rounds).last_turns.values():
                self.waiting[turn.lane].append(turn)
        return self.waiting[lane].popleft()


def full_steps(stream: Stream, ranks: Ranks | None = None) -> Iterator[Step]:
    """Yields the steps that training would take, with no prefetching. Without `ranks`, the stream has every lane."""
    tail = Tail(stream, stream, ranks or OneRank())
    while True:
        step = tail.next_round()
        tail.top_up(step)
        yield step
