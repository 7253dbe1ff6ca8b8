"""Samples, and the one batch type: a flat run of tokens cut into segments."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

IGNORED = -100
_PAD_SEGMENT = 128  # padding comes in short segments, since attention costs the square of their length

Ints = npt.NDArray[np.int64]


@dataclass
class Sample:
    """A sample is one document, or a prompt followed by children, which see the prompt but not each other."""

    ids: Ints
    labels: Ints  # unshifted, and IGNORED where nothing is learned
    children: tuple[int, ...] = ()  # their lengths
    extra: Any = None  # whatever else the objective needs
    source: int | Ints = 0  # its number in a mix, or each token's

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    def sequences(self) -> list["Sample"]:
        """Returns the document itself, or the prompt with each of its children."""
        if not self.children:
            return [self]
        prompt_length = len(self) - sum(self.children)
        sequences = []
        for start, stop in itertools.pairwise(np.cumsum([prompt_length, *self.children])):
            indices = np.r_[:prompt_length, start:stop]
            sequences.append(Sample(self.ids[indices], self.labels[indices]))
        return sequences


PackedRows = Sequence[Sequence[Sample]]


class Segment(NamedTuple):
    """A stretch of a batch's tokens that attends causally to itself, to its parent, and to nothing else."""

    start: int
    stop: int
    parent: int | None = None  # the index of another segment


@dataclass
class Batch:
    """A micro-batch of T tokens, N of which are targets. Its tensors are on the host.

    A sequence is a document, or a prompt with one of its children.
    """

    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    rows: Tensor  # [T] the packed row that each token came from; -1 for padding
    predicted_from: Tensor  # [N] the index of the token whose hidden state predicts each target
    targets: Tensor  # [N] token ids
    sequences: Tensor  # [N] the sequence that each target belongs to
    ends: Tensor  # [sequences] the index of each one's last token
    segments: list[Segment]
    samples: list[Sample]
    row_count: int
    totals: dict[str, int] = field(default_factory=dict)  # counts over the whole step, on all ranks
    memo: dict[str, Tensor] = field(default_factory=dict)  # what an objective keeps for its next pass on this batch
    number: int | None = None  # under train.bitwise, its place among the step's micro-batches on all ranks

    @property
    def is_dummy(self) -> bool:
        """A dummy batch holds only padding. A rank that has run out of rows takes one to stay in step."""
        return not self.samples


def join(samples: Sequence[Sample]) -> Sample:
    """Joins documents into one, so that attention runs across them and each one's end predicts the next's start."""
    ids = np.concatenate([sample.ids for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    return Sample(ids, labels, source=np.repeat([sample.source for sample in samples], list(map(len, samples))))


def collate(rows: PackedRows, length: int = 0, multiple: int = 1) -> Batch:
    """Lays packed rows end to end, padded to at least `length` tokens and to a `multiple`. No rows make a dummy."""
    samples = list(itertools.chain(*rows))
    real_tokens = sum(map(len, samples))
    total = math.ceil(max(real_tokens, length, 2) / multiple) * multiple
    ids = np.zeros(total, np.int64)
    labels = np.full(total, IGNORED)
    positions = np.zeros(total, np.int64)
    row_of_token = np.full(total, -1)
    sequence_of_token = np.zeros(total, np.int64)
    previous_token = np.arange(total) - 1  # which predicts each token: this is the shift of the labels
    segments: list[Segment] = []
    ends: list[int] = []

    def add_segment(start: int, size: int, first_position: int, parent: int | None) -> None:
        segments.append(Segment(start, start + size, parent))
        positions[start : start + size] = np.arange(first_position, first_position + size)
        sequence_of_token[start : start + size] = len(ends)

    start = 0
    for row_index, row in enumerate(rows):
        for sample in row:
            stop = start + len(sample)
            ids[start:stop] = sample.ids
            labels[start + 1 : stop] = sample.labels[1:]  # nothing comes before the first token to predict it
            row_of_token[start:stop] = row_index

            prompt_index = len(segments)
            prompt_length = len(sample) - sum(sample.children)
            add_segment(start, prompt_length, first_position=0, parent=None)
            child_start = start + prompt_length
            for child_length in sample.children:
                add_segment(child_start, child_length, first_position=prompt_length, parent=prompt_index)
                previous_token[child_start] = start + prompt_length - 1
                child_start += child_length
                ends.append(child_start - 1)
            if not sample.children:
                ends.append(stop - 1)
            start = stop
    for start in range(real_tokens, total, _PAD_SEGMENT):
        segments.append(Segment(start, min(start + _PAD_SEGMENT, total)))

    is_target = labels != IGNORED
    return Batch(
        input_ids=torch.from_numpy(ids),
        positions=torch.from_numpy(positions),
        rows=torch.from_numpy(row_of_token),
        predicted_from=torch.from_numpy(previous_token[is_target]),
        targets=torch.from_numpy(labels[is_target]),
        sequences=torch.from_numpy(sequence_of_token[is_target]),
        ends=torch.tensor(ends, dtype=torch.int64),
        segments=segments,
        samples=samples,
        row_count=len(rows),
    )
