"""Grouping samples of like length into padded batches, for models that can't be packed."""

from collections.abc import Sequence

from isotrain.data.batch import Sample

_MAX_PADDING_SHARE = 0.2


def group_by_length(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """A group takes at most `budget` tokens with its padding, unless it is a single sample."""
    groups: list[list[Sample]] = []
    width = rows = needed = 0  # of the last group: its longest sequence, its sequences, and its samples' own sizes
    for sample in sorted(samples, key=_width, reverse=True):
        rows += _rows(sample)
        needed += padded_size(sample)
        if not groups or rows * width > budget or needed < (1 - _MAX_PADDING_SHARE) * rows * width:
            groups.append([])
            width, rows, needed = _width(sample), _rows(sample), padded_size(sample)
        groups[-1].append(sample)
    return groups


def padded_size(sample: Sample) -> int:
    """Counts the tokens that a sample takes in a batch of its own, where each child repeats the prompt."""
    return _rows(sample) * _width(sample)


def _rows(sample: Sample) -> int:
    return len(sample.children) or 1


def _width(sample: Sample) -> int:
    return len(sample) - sum(sample.children) + max(sample.children, default=0)
