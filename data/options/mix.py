"""Holds a lane to the shares in `data.weights`: the source that is furthest behind its share comes next."""

import math
from collections.abc import Sequence

from isotrain.configs.schema import DataConfig

_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly
_BYTES_PER_TOKEN = 4  # stands in for a row's tokens until it is tokenised
_MOST_MISSES = 512  # after so many dropped rows in a row, each counts as a packed row, or the search would never end

Waiting = Sequence[tuple[int, int]]  # the source and the length of each of a lane's pending samples, oldest first


class Mix:
    """A mix by rows counts the rows that are drawn. One by tokens counts those that are packed."""

    def __init__(self, config: DataConfig, sources: int, lane: int, lanes: int, packs: bool) -> None:
        self.by_tokens = sources > 1 and config.weights_by == "tokens"
        weights = config.scaled_weights if sources > 1 else [1.0]
        total = sum(weights)
        self.weights = [weight / total for weight in weights]
        self.max_seq_len = config.max_seq_len
        self.packs = packs
        self.amounts = [0] * sources
        self.misses = [0] * sources

        # Each lane counts another part of a source's next sample as given, so that their rounding cancels out.
        self._phases = [(lane * _GOLDEN + (source + 0.5) / sources) % 1 for source in range(sources)]
        self._sources = sorted(range(sources), key=self._phases.__getitem__)  # ties go to the first
        # Rows are dealt to the lanes in turn. With this offset they fall due in that order, so passes end together.
        self._offset = (lane + 0.5) / lanes

    def first(self, times: Sequence[float]) -> int:
        return min(self._sources, key=times.__getitem__)

    def due_to_draw(self, waiting: Waiting) -> list[float]:
        """Returns the point in the run at which each source's next row is due."""
        amounts = [amount + self._offset for amount in self.amounts]
        for source, length in waiting:
            amounts[source] += length
        return [amount / weight for amount, weight in zip(amounts, self.weights, strict=True)]

    def delay(self, source: int, row_bytes: int) -> float:
        """Returns how much later a source is due, once a row of it has been drawn."""
        amount = row_bytes / _BYTES_PER_TOKEN + 1 if self.by_tokens else 1
        return amount / self.weights[source]

    def due_to_pack(self, waiting: Waiting) -> list[float]:
        """Returns the same for each waiting sample, in a mix by tokens."""
        amounts = list(self.amounts)
        latest = [-math.inf] * len(amounts)
        times = []
        for source, length in waiting:
            head_start = length if self.packs else 0  # since a long sample fits no gap
            time = (amounts[source] + self._phases[source] * length) / self.weights[source] - head_start
            latest[source] = max(latest[source], time)
            times.append(latest[source])
            amounts[source] += length
        return times

    def lags(self, waiting: Waiting) -> bool:
        """Says whether a row that isn't drawn yet may be due within the next packed row."""
        return bool(waiting) and min(self.due_to_draw(waiting)) < min(self.due_to_pack(waiting)) + self.max_seq_len

    def count_drawn(self, source: int, has_samples: bool) -> None:
        if not self.by_tokens:
            self.amounts[source] += 1
            return
        self.misses[source] = 0 if has_samples else self.misses[source] + 1
        if self.misses[source] > _MOST_MISSES:
            self.amounts[source] += self.max_seq_len

    def count_packed(self, source: int, length: int) -> None:
        if self.by_tokens:
            self.amounts[source] += length
