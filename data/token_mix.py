"""Mixes sources by their shares of tokens, for `data.weights_by: tokens`."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from isotrain.data.lane import Lane, LaneContext, LaneState, Pending, Snapshot

_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly
_TRIAL_ROWS = 512  # a lane tries this many rows of a source whose first rows gave nothing


class TokenMixSnapshot(NamedTuple):
    """The state of a `TokenMixLane` after some step."""

    parts: tuple[Snapshot, ...]
    tokens: tuple[int | None, ...]

    @property
    def pending(self) -> tuple[Pending, ...]:
        return tuple(itertools.chain.from_iterable(part.pending for part in self.parts))

    def to_json(self) -> LaneState:
        return {"parts": [part.to_json() for part in self.parts], "tokens": list(self.tokens)}


class TokenMixLane:
    """Keeps a lane for each source, and takes each packed row from the source that is furthest behind its share.

    It counts the tokens that are trained on, so neither long documents nor dropped rows move the shares.
    """

    def __init__(self, context: LaneContext, number: int) -> None:
        self.context = context
        self.number = number
        self.weights = context.corpus.config.scaled_weights
        self.parts = [Lane(context, number, source) for source in range(len(context.sources))]
        self.tokens: list[int | None] = [0] * len(self.parts)  # of each source so far; None if it gives nothing

    @property
    def pending(self) -> tuple[Pending, ...]:
        return self.snapshot().pending

    def refill(self, counts: Counter[str]) -> int:
        dropped_progress = 0
        for source, part in enumerate(self.parts):
            if self.tokens[source] is None:
                continue
            is_on_trial = source in self.context.corpus.barren_sources and not part.draws
            dropped = part.refill(counts, _TRIAL_ROWS if is_on_trial else math.inf)
            if is_on_trial and not part.pending:
                self.tokens[source] = None  # or every step would search all of it
            else:
                dropped_progress += dropped
        return dropped_progress

    def pack(self) -> list[Pending]:
        ready = [source for source, part in enumerate(self.parts) if part.pending]
        if not ready:
            return []
        source = min(ready, key=self._due_at)
        packed_row = self.parts[source].pack()
        self.tokens[source] = (self.tokens[source] or 0) + sum(len(pending.sample) for pending in packed_row)
        return packed_row

    def encode_ahead(self) -> None:
        for part in self.parts:
            part.encode_ahead()

    def snapshot(self) -> TokenMixSnapshot:
        return TokenMixSnapshot(tuple(part.snapshot() for part in self.parts), tuple(self.tokens))

    def seek(self, state: LaneState) -> None:
        self.tokens = list(state["tokens"])
        for part, part_state in zip(self.parts, state["parts"], strict=True):
            part.seek(part_state)

    def restore(self, state: LaneState) -> None:
        for part, part_state in zip(self.parts, state["parts"], strict=True):
            part.restore(part_state)

    def _due_at(self, source: int) -> float:
        """Returns the point in the run at which a source's next packed row is due.

        Each lane counts another part of that row as given. So the lanes take turns, and their rounding cancels out.
        """
        config = self.context.corpus.config
        length = config.max_seq_len if self.context.packs else len(self.parts[source].pending[0].sample)
        phase = (self.number * _GOLDEN + (source + 0.5) / len(self.parts)) % 1
        return ((self.tokens[source] or 0) + phase * length) / self.weights[source]
