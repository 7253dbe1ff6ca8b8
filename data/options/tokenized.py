"""Reads rows that were tokenised beforehand."""

import numpy as np

from isotrain.common.errors import Misread, RowError, brief
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.files.container import Row
from isotrain.data.rows.formats import ROW_WEIGHTS, Format, Tokens, is_blank, maybe_structured, peek, structured

_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")


def parse_tokens(row: Row, columns: Format, vocab_size: int) -> Tokens:
    """Applies a row's loss masks, removes its padding, and finds its documents. `columns` hold the ids and labels."""
    ids_column, labels_column = (*columns, "labels")[:2]
    ids = _as_integers(row, ids_column)
    per_token = {}
    for name in (labels_column, "attention_mask", "position_ids", *_MASKS):
        if row.get(name) not in (None, ""):
            per_token[name] = _as_integers(row, name)
    for name in ROW_WEIGHTS:
        if isinstance(maybe_structured(peek(row, name)), list):  # it has a weight for each token, not one for the row
            if not all(weight in (0, 1) for weight in structured(row[name], name)):
                raise RowError(f"{name} must hold only 0 and 1, since a token is learned in full or not at all")
            per_token[name] = _as_integers(row, name)
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} entries and {ids_column} has {len(ids)}. Give one for each token")

    labels = per_token.get(labels_column)
    if labels is not None and _repeats(labels[:-1], ids[1:]) and not _repeats(labels[:-1], ids[:-1]):
        raise Misread(f"{labels_column} is {ids_column} shifted by one, which isotrain does itself. Give it unshifted")
    for name in per_token.keys() & {*_MASKS, *ROW_WEIGHTS}:
        labels = np.where(per_token[name] != 0, ids if labels is None else labels, IGNORED)

    if "attention_mask" in per_token:
        is_real = per_token["attention_mask"] != 0
        ids = ids[is_real]
        per_token = {name: values[is_real] for name, values in per_token.items()}
        if labels is not None:
            labels = labels[is_real]

    tokens = Tokens(ids, labels, _document_starts(row, per_token, len(ids)))
    for values in (ids, tokens.targets):
        outside = values[(values < 0) | (values >= vocab_size)]
        if len(outside):
            raise RowError(f"the token id {outside[0]} is outside the model's vocabulary of {vocab_size}")
    return tokens


def _repeats(labels: Ints, ids: Ints) -> bool:
    return bool(((labels == ids) | (labels == IGNORED)).all())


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


def _as_integers(row: Row, column: str) -> Ints:
    value = structured(row[column], column)
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal length
        array = np.array(None)
    is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and np.array_equal(array, np.rint(array)))
    if array.ndim != 1 or not is_whole:
        raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")
    return array.astype(np.int64)
