"""Reads rows that were tokenised beforehand."""

from dataclasses import dataclass, field

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.files.container import Row
from isotrain.data.rows.marks import ROW_WEIGHTS
from isotrain.data.rows.values import is_blank, maybe_structured, peek, structured

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
PACKING = ("position_ids", "seq_lengths")  # these say where the documents of a packed row begin


@dataclass
class Tokens:
    """These are the tokens of a row that was tokenised beforehand. Without `labels`, all of them are learned."""

    ids: Ints
    labels: Ints | None
    starts: list[int] = field(default_factory=list)  # of each document but the first, if the row was packed

    @property
    def targets(self) -> Ints:
        if self.labels is None:
            return self.ids
        learned: Ints = self.labels[self.labels != IGNORED]
        return learned


def parse_tokens(row: Row, ids_column: str, labels_column: str) -> Tokens:
    """Reads a tokenised row. It applies the row's loss masks, removes its padding, and finds its documents."""
    ids = _as_integers(row, ids_column)
    per_token = {}
    for name in (labels_column, "attention_mask", "position_ids", *MASKS):
        if row.get(name) not in (None, ""):
            per_token[name] = _as_integers(row, name)
    for name in ROW_WEIGHTS:
        if isinstance(maybe_structured(peek(row, name)), list):  # it has a weight for each token, not one for the row
            per_token[name] = _as_mask(row, name)
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} entries and {ids_column} has {len(ids)}. Give one for each token")

    labels = per_token.get(labels_column)
    for name in per_token.keys() & {*MASKS, *ROW_WEIGHTS}:
        if labels is None:
            labels = ids
        labels = np.where(per_token[name] != 0, labels, IGNORED)

    if "attention_mask" in per_token:
        is_real = per_token["attention_mask"] != 0
        ids = ids[is_real]
        per_token = {name: values[is_real] for name, values in per_token.items()}
        if labels is not None:
            labels = labels[is_real]
    return Tokens(ids, labels, _document_starts(row, per_token, len(ids)))


def _document_starts(row: Row, per_token: dict[str, Ints], length: int) -> list[int]:
    starts: set[int] = set()
    if "attention_mask" in per_token:  # axolotl numbers the documents there
        starts.update(np.flatnonzero(np.diff(per_token["attention_mask"])) + 1)
    if "position_ids" in per_token:
        steps = np.diff(per_token["position_ids"])
        if (steps > 1).any():
            raise RowError("position_ids skips positions, which isotrain can't. Count them up by one in each document")
        starts.update(np.flatnonzero(steps < 1) + 1)
    if not is_blank(row.get("seq_lengths")):
        lengths = _as_integers(row, "seq_lengths")
        if lengths.sum() != length or (lengths < 0).any():
            raise RowError(f"seq_lengths must add up to the row's {length} tokens, not be {brief(lengths.tolist())}")
        starts.update(np.cumsum(lengths))
    return sorted(int(start) for start in starts if 0 < start < length)


def _as_mask(row: Row, column: str) -> Ints:
    weights = structured(row[column], column)
    if not all(weight in (0, 1) for weight in weights):
        raise RowError(f"{column} must hold only 0 and 1, since a token is learned in full or not at all")
    return np.array(weights, np.int64)


def _as_integers(row: Row, column: str) -> Ints:
    value = structured(row[column], column)
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal length
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")
    return array.astype(np.int64)
