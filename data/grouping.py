"""Groups samples of similar length into padded batches, for models that can't be packed."""

from collections.abc import Sequence

from isotrain.data.batch import Sample

_MAX_PADDING_SHARE = 0.2


def group_by_length(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """Returns groups that each take at most `budget` tokens with their padding, unless they are a single sample."""
    groups: list[list[Sample]] = []
    # These describe the last group. Its first sample is its longest, and the others are padded to that width.
    width = sequences = needed_tokens = 0
    for sample in sorted(samples, key=_longest_sequence, reverse=True):
        sequences += _count_sequences(sample)
        needed_tokens += padded_size(sample)
        is_too_large = sequences * width > budget
        is_too_padded = needed_tokens < (1 - _MAX_PADDING_SHARE) * sequences * width
        if not groups or is_too_large or is_too_padded:
            groups.append([])
            width = _longest_sequence(sample)
            sequences = _count_sequences(sample)
            needed_tokens = padded_size(sample)
        groups[-1].append(sample)
    return groups


def padded_size(sample: Sample) -> int:
    """Counts the tokens that a sample takes in a batch of its own, where each child repeats the prompt."""
    return _count_sequences(sample) * _longest_sequence(sample)


def _count_sequences(sample: Sample) -> int:
    return len(sample.children) or 1


def _longest_sequence(sample: Sample) -> int:
    prompt_length = len(sample) - sum(sample.children)
    return prompt_length + max(sample.children, default=0)
