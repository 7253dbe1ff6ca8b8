"""Samples, and the one batch type: a flat run of tokens cut into segments."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

IGNORED = -100
_PAD_SEGMENT = 128  # padding comes in short segments, since attention costs the square of their length

Ints = npt.NDArray[np.int64]


@dataclass
class Sample:
    """One document; or a prompt followed by its children, each of which sees the prompt but no other child."""

    ids: Ints
    labels: Ints  # unshifted, and IGNORED where nothing is learned
    children: tuple[int, ...] = ()  # their lengths
    extra: Any = None  # whatever else the objective needs

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    def sequences(self) -> list["Sample"]:
        """The document itself, or the prompt with each of its children."""
        edges = np.cumsum([len(self) - sum(self.children), *self.children])
        picks = [np.r_[: edges[0], start:stop] for start, stop in itertools.pairwise(edges)]
        return [Sample(self.ids[pick], self.labels[pick]) for pick in picks] or [self]


class Segment(NamedTuple):
    start: int
    stop: int
    parent: int | None = None  # the number of the segment that it attends to, besides itself


@dataclass
class Batch:
    """T tokens with N targets among them. A sequence is a document, or a prompt with one of its children."""

    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    rows: Tensor  # [T] the row that each token came from; -1 for padding
    sources: Tensor  # [N] the token whose hidden state predicts each target
    targets: Tensor  # [N] token ids
    sequences: Tensor  # [N] the sequence that each target belongs to
    ends: Tensor  # [sequences] each one's last token
    segments: list[Segment]
    samples: list[Sample]
    row_count: int
    totals: dict[str, int] = dataclasses.field(default_factory=dict)  # counts over the whole step, on all ranks
    memo: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # what an objective keeps for its next pass

    def pinned(self) -> Self:
        """In page-locked memory, from which a GPU copies without making the host wait."""
        tensors: dict[str, Any] = {name: x.pin_memory() for name, x in vars(self).items() if isinstance(x, Tensor)}
        return dataclasses.replace(self, **tensors)


def join(samples: Sequence[Sample]) -> Sample:
    """Documents as one, so that attention runs across them and each one's end predicts the next one's start."""
    return Sample(np.concatenate([x.ids for x in samples]), np.concatenate([x.labels for x in samples]))


def collate(rows: Sequence[Sequence[Sample]], length: int = 0, multiple: int = 1) -> Batch:
    """Lay rows end to end, padded to at least `length` tokens and to a `multiple`. No rows make a filler."""
    samples = [sample for row in rows for sample in row]
    real = sum(map(len, samples))
    total = -(-max(real, length, 2) // multiple) * multiple
    ids, positions = np.zeros(total, np.int64), np.zeros(total, np.int64)
    labels, row_of = np.full(total, IGNORED), np.full(total, -1)
    before, sequence_of = np.arange(total) - 1, np.zeros(total, np.int64)
    segments: list[Segment] = []
    ends: list[int] = []
    at = 0
    for number, row in enumerate(rows):
        for sample in row:
            stop = at + len(sample)
            ids[at:stop], labels[at + 1 : stop], row_of[at:stop] = sample.ids, sample.labels[1:], number
            trunk, parent = len(sample) - sum(sample.children), len(segments)
            segments.append(Segment(at, at + trunk))
            positions[at : at + trunk], sequence_of[at:stop] = np.arange(trunk), len(ends)
            at += trunk
            for child in sample.children:
                segments.append(Segment(at, at + child, parent))
                positions[at : at + child], sequence_of[at : at + child] = np.arange(trunk, trunk + child), len(ends)
                before[at] = segments[parent].stop - 1
                at += child
                ends.append(at - 1)
            if not sample.children:
                ends.append(at - 1)
    segments += [Segment(start, min(start + _PAD_SEGMENT, total)) for start in range(real, total, _PAD_SEGMENT)]
    learned = labels != IGNORED
    as_tensor = torch.from_numpy
    return Batch(
        input_ids=as_tensor(ids),
        positions=as_tensor(positions),
        rows=as_tensor(row_of),
        sources=as_tensor(before[learned]),
        targets=as_tensor(labels[learned]),
        sequences=as_tensor(sequence_of[learned]),
        ends=torch.tensor(ends, dtype=torch.int64),
        segments=segments,
        samples=samples,
        row_count=len(rows),
    )
