"""Runs a model that can't be packed, with each sequence in a row of a padded batch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils

from isotrain.common.errors import UserError
from isotrain.data.batch import Batch
from isotrain.modeling.edges.probe import agree, check_rope
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload

log = logging.getLogger(__name__)


class Padded(NamedTuple):
    input_ids: Tensor  # [sequences, longest]
    indices: Tensor  # [T] where each of the batch's tokens is in the flattened `input_ids`
    is_real: Tensor  # [sequences, longest] whether each place holds a sample's token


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
    padded = _pad_sequences(batch)
    with known_to_be_unpacked():
        states, output = model.run(upload(padded.input_ids, model.device), **arguments)
    return states.flatten(0, 1).index_select(0, upload(padded.indices, model.device)), output, padded


def _pad_sequences(batch: Batch) -> Padded:
    """Puts each sequence in a row of its own. Padding goes on the right, where a causal model needs no mask for it."""
    spans = [torch.arange(segment.start, segment.stop) for segment in batch.segments]
    ends = set(batch.ends.tolist())
    if batch.is_dummy:
        ends = {batch.segments[0].stop - 1}
    sequences = []
    for segment, span in zip(batch.segments, spans, strict=True):
        if segment.stop - 1 not in ends:  # it is a prompt, or padding
            continue
        prompt = [] if segment.parent is None else [spans[segment.parent]]
        sequences.append(torch.cat([*prompt, span]))

    tokens = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    indices = torch.zeros_like(batch.input_ids)
    for row, sequence in enumerate(sequences):
        indices[sequence] = row * tokens.shape[1] + torch.arange(len(sequence))
    is_real = nn.utils.rnn.pad_sequence([batch.rows[sequence] >= 0 for sequence in sequences], batch_first=True)
    return Padded(batch.input_ids[tokens], indices, is_real)


@contextmanager
def known_to_be_unpacked() -> Iterator[None]:
    """transformers looks at the positions to see if a row is packed, which makes the host wait for the device."""
    find_packed = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find_packed
