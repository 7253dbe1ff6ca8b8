"""The path that a model's forward pass takes, and the padded rows for a model that can't be packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils

from isotrain.data.batch import Batch


@dataclass(frozen=True)
class ForwardPath:
    """Each field is a faster way, which the probe rules out for a model or a device that it would get wrong."""

    packs: bool = True  # segments share a forward pass, through our attention function
    pads: bool = True  # failing that, samples share one as the rows of a padded batch
    chunks_head: bool = True  # the output layer runs on targets only, in chunks
    flash: bool = False  # attention uses the variable-length flash kernel
    mixed_matmul: bool = False  # bf16 matmuls can add straight into an fp32 tensor
    fits_flash: bool = True  # every layer can use that kernel, where a soft cap or sinks rule it out for some

    def describe_attention(self) -> str:
        if not self.packs:
            return "the model's own, without packing"
        kind = "variable-length flash attention" if self.flash and self.fits_flash else "per-segment attention"
        return f"{kind}, checked against the model's own"


class Padded(NamedTuple):
    input_ids: Tensor  # [sequences, longest]
    indices: Tensor  # [T] where each of the batch's tokens is in the flattened `input_ids`
    is_real: Tensor  # [sequences, longest] whether each place holds a sample's token


def pad_sequences(batch: Batch) -> Padded:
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
