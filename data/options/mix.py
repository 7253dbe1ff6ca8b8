"""Holds a lane to the shares in `data.weights`: the source that is furthest behind its share comes next."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from isotrain.common.errors import UserError
from isotrain.data.edges.corpus import Corpus
from isotrain.data.encoder import describe_events
from isotrain.data.order import LaneState
from isotrain.data.stream import Drawn, Lane, LaneContext, Pending, Snapshot

log = logging.getLogger(__name__)

_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly
_BYTES_PER_TOKEN = 4  # stands in for a row's tokens until it is tokenised
_MOST_MISSES = 512  # after so many dropped rows in a row, each counts as a packed row, or the search would never end
_MOST_FILTERED = 1 << 17  # the same under a transform, which may keep one row in thousands
# Waiting for other lanes leaves ranks idle, and a mix may end an epoch of some source in every step. So above this
# many lanes, they wait only at the end of a source's first, and only in a mix by rows, where they reach it together.
_FEW_LANES = 32


def shares_of(weights: list[float]) -> list[float]:
    """It first brings the largest near 1, so that no sum overflows. A power of two changes no ratio by a bit."""
    _, exponent = math.frexp(max(weights))
    scaled = [max(math.ldexp(weight, -exponent), sys.float_info.min) for weight in weights]
    total = sum(scaled)
    return [weight / total for weight in scaled]


class MixedLane(Lane):
    """A mix by rows counts the rows that are drawn. One by tokens counts those that are packed."""

    def __init__(self, context: LaneContext, number: int) -> None:
        super().__init__(context, number)
        self.config = config = context.corpus.config
        sources = len(context.sources)
        self.by_tokens = config.weights_by == "tokens"
        self.weights = shares_of(config.weights)
        self.amounts = [0] * sources
        self.misses = [0] * sources
        if context.lane_count > _FEW_LANES:
            self.last_paced_epoch = 0 if self.by_tokens else 1

        # Each lane counts another part of a source's next sample as given, so that their rounding cancels out.
        self._phases = [(number * _GOLDEN + (source + 0.5) / sources) % 1 for source in range(sources)]
        self._sources = sorted(range(sources), key=self._phases.__getitem__)  # ties go to the first
        # Rows are dealt to the lanes in turn. With this offset they fall due in that order, so passes end together.
        self._offset = (number + 0.5) / context.lane_count

    def pack(self) -> list[Pending]:
        if self.by_tokens:
            due = self._due_to_pack()
            self.pending = [self.pending[index] for index in sorted(range(len(due)), key=due.__getitem__)]
        packed_row = super().pack()
        for pending in packed_row:
            pending.sample.source = pending.source
            self.amounts[pending.source] += len(pending.sample.ids) if self.by_tokens else 0
        return packed_row

    def snapshot(self) -> Snapshot:
        return super().snapshot()._replace(amounts=tuple(self.amounts), misses=tuple(self.misses))

    def seek(self, state: LaneState) -> None:
        super().seek(state)
        self.amounts, self.misses = list(state["amounts"]), list(state["misses"])

    def _needs_rows(self) -> bool:
        """A mix by tokens also draws while a row that isn't drawn yet may be due within the next packed row."""
        if super()._needs_rows():
            return True
        return self.by_tokens and min(self._due_to_draw()) < min(self._due_to_pack()) + self.config.max_seq_len

    def _upcoming(self) -> Iterator[Drawn]:
        due = self._due_to_draw()
        while drawn := self._draw(source := min(self._sources, key=due.__getitem__), math.inf):
            amount = drawn.row.size / _BYTES_PER_TOKEN + 1 if self.by_tokens else 1
            due[source] += amount / self.weights[source]
            yield drawn

    def _encode_and_enqueue(self, rows: list[Drawn]) -> list[bool]:
        are_kept = super()._encode_and_enqueue(rows)
        for (cursor, _), is_kept in zip(rows, are_kept, strict=True):
            source = self.source_of_feed[cursor.feed]
            if not self.by_tokens:
                self.amounts[source] += 1
                continue
            self.misses[source] = 0 if is_kept else self.misses[source] + 1
            is_filtered = self.config.transform and source not in self.context.corpus.barren_sources
            if self.misses[source] > (_MOST_FILTERED if is_filtered else _MOST_MISSES):
                self.amounts[source] += self.config.max_seq_len
        return are_kept

    def _pass_on_progress(self, new: range) -> None:
        for source in self.context.corpus.barren_sources:  # searching those must not end the run
            self.dropped.pop(source, None)
        super()._pass_on_progress(new)

    def _due_to_draw(self) -> list[float]:
        """Returns the point in the run at which each source's next row is due."""
        amounts = [amount + self._offset for amount in self.amounts]
        for pending in self.pending if self.by_tokens else ():
            amounts[pending.source] += len(pending.sample.ids)
        return [amount / weight for amount, weight in zip(amounts, self.weights, strict=True)]

    def _due_to_pack(self) -> list[float]:
        """Returns the same for each pending sample, in a mix by tokens."""
        amounts = list(self.amounts)
        latest = [-math.inf] * len(amounts)
        times = []
        for pending in self.pending:
            source, length = pending.source, len(pending.sample.ids)
            head_start = length if self.context.packs else 0  # since a long sample fits no gap
            time = (amounts[source] + self._phases[source] * length) / self.weights[source] - head_start
            latest[source] = max(latest[source], time)
            times.append(latest[source])
            amounts[source] += length
        return times


def find_barren_sources(corpus: Corpus) -> set[int]:
    """Warns of each source whose first rows are all dropped."""
    barren = set()
    for number, source in enumerate(corpus.sources):
        counts: Counter[str] = Counter()
        with suppress(UserError):  # a broken row, which the stream will report
            if not any(corpus.encode([record], counts)[0] for record in corpus.first_rows(source)):
                barren.add(number)
                log.warning(
                    f"{source.name} gives nothing to learn in its first rows ({'; '.join(describe_events(counts))}), "
                    "so the other sources take its share."
                )
    return barren
