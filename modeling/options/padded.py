"""Runs a model that can't be packed, with each sequence in a row of a padded batch."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from isotrain.common.errors import UserError
from isotrain.data.batch import Batch, Ints, PackedRows, Sample, Segment
from isotrain.modeling.edges.probe import agree, check_rope
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)

_MAX_PADDING_SHARE = 0.2


class Padded(NamedTuple):
    size: int  # the places in all rows
    places: Tensor  # [T] that of each of the batch's tokens. A prompt has its last one

    def spread(self, values: Tensor, filler: int) -> Tensor:
        return torch.full((self.size,), filler).scatter_(0, self.places, values)


def can_pad(model: Model, ids: Tensor, first: int, packing_fault: str, max_seq_len: int) -> bool:
    """Tells whether samples can run side by side, or refuses the run. `ids` [1, T] has two, the shorter one `first`."""
    name = model.lm.config.model_type
    if model.mesh.sequence_size > 1:
        raise UserError(f"{name} can't use train.accelerator.ulysses_size: {packing_fault}. Set it to 1.")

    def find_fault() -> str | None:
        shorter, longer = ids[:, :first], ids[:, first:]
        together, _ = model.run(torch.cat([ids[:, : longer.shape[1]], longer]))
        alone = [model.run(document)[0] for document in (shorter, longer)]
        if not agree(model, together[:1, :first], alone[0]) or not agree(model, together[1:], alone[1]):
            return "samples side by side give other results than separate ones"
        return check_rope(model.lm.config.get_text_config(), max_seq_len)

    fault = model.world.first(model(find_fault))
    if fault and model.shares_prompts:  # a prompt's answers run side by side
        raise UserError(f"{name} can't score several answers to a prompt: {fault}. Lower data.max_seq_len.")
    how = "one sample at a time" if fault else "samples of like length side by side"
    log.warning(f"{name} can't be packed, so it runs {how}, which is slower: {packing_fault}.")
    return not fault


def run_padded(model: Model, batch: Batch, arguments: dict[str, Any]) -> tuple[Tensor, Any, Padded]:
    """Returns the states of the batch's tokens in their own order, the model's whole output, and the rows that ran."""
    sequences = sequences_of(batch.segments, range(len(batch.input_ids)))
    tokens, places = pad_rows([sequences], len(batch.input_ids))
    with known_to_be_unpacked():
        states, output = model.run(upload(batch.input_ids[tokens].view(len(sequences), -1), model.device), **arguments)
    return states.flatten(0, 1).index_select(0, upload(places, model.device)), output, Padded(len(tokens), places)


def sequences_of(segments: list[Segment], own: range) -> list[Ints]:
    """Returns the tokens of each sequence that has some in `own`, from its start to the last of those."""
    present = [number for number, each in enumerate(segments) if max(each.start, own.start) < min(each.stop, own.stop)]
    prompts = {segments[number].parent for number in present}
    sequences = []
    for start, stop, parent in (segments[number] for number in present if number not in prompts):
        prompt = Segment(0, 0) if parent is None else segments[parent]
        sequences.append(np.r_[prompt.start : prompt.stop, start : min(stop, own.stop)])
    return sequences


def pad_rows(groups: Sequence[Sequence[Ints]], length: int) -> tuple[Tensor, Tensor]:
    """Lays sequences end to end, each padded to its group's longest. On the right, a causal model needs no mask for it.

    Returns the token at each place, and the place of each of a batch's `length` tokens.
    """
    rows, places, start = [], np.zeros(length, np.int64), 0
    for group in groups:
        width = max(map(len, group))
        for sequence in group:
            rows += [sequence, np.full(width - len(sequence), sequence[-1])]
            places[sequence] = start + np.arange(len(sequence))
            start += width
    return torch.from_numpy(np.concatenate(rows)), torch.from_numpy(places)


@contextmanager
def known_to_be_unpacked() -> Iterator[None]:
    """transformers looks at the positions to see if a row is packed, which makes the host wait for the device."""
    find_packed = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find_packed


def padded_batches(parts: list[PackedRows], can_pad: bool) -> list[PackedRows]:
    """Regroups the samples of micro-batches by length. None takes more room than the largest would have, packed."""
    samples = [list(itertools.chain(*part)) for part in parts]
    sizes = [sum(math.prod(_shape(sample)) for sample in of_part) for of_part in samples]
    groups = group_by_length(list(itertools.chain(*samples)), max(sizes, default=0) if can_pad else 0)
    return [[[sample] for sample in group] for group in groups]


def group_by_length(samples: Sequence[Sample], budget: float = math.inf) -> list[list[Sample]]:
    """Returns groups that each take at most `budget` tokens with their padding, unless they are a single sample."""
    groups: list[list[Sample]] = []
    # These describe the last group. Its first sample is its longest, and the others are padded to that width.
    width = sequences = needed_tokens = 0
    for sample in sorted(samples, key=lambda sample: _shape(sample)[1], reverse=True):
        count, longest = _shape(sample)
        sequences += count
        needed_tokens += count * longest
        is_too_large = sequences * width > budget
        is_too_padded = needed_tokens < (1 - _MAX_PADDING_SHARE) * sequences * width
        if not groups or is_too_large or is_too_padded:
            groups.append([])
            width, sequences, needed_tokens = longest, count, count * longest
        groups[-1].append(sample)
    return groups


def _shape(sample: Sample) -> tuple[int, int]:
    """Returns the rows and the width of a sample in a batch of its own, where each child repeats the prompt."""
    return len(sample.children) or 1, len(sample) - sum(sample.children) + max(sample.children, default=0)
