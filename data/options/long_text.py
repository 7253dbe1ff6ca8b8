"""Tokenises a long text in pieces, since the tokenizer needs over a hundred bytes of memory for each byte of text.

The pieces overlap. A piece's first and last tokens may be wrong for lack of context, so two pieces are joined in the
middle of their overlap, where they give the same tokens. The result is then that of the whole text.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from isotrain.data.batch import Ints
from isotrain.data.rows.tokenizer import PIECE_CHARACTERS

_OVERLAP_CHARACTERS = 1 << 13
_AGREEING_TOKENS = 16
_ID, _START, _STOP = range(3)  # the columns of a table of tokens


def encode_in_pieces(backend: Tokenizer, text: str, with_offsets: bool) -> tuple[Ints, Ints]:
    """Returns the text's ids [N], and if asked, where each token starts and stops in it [N, 2]."""
    ids = []
    offsets: list[Any] = [np.empty((0, 2), np.int32)]
    for tokens in _joined_pieces(backend, text):
        ids.append(tokens[:, _ID].copy())
        if with_offsets:
            offsets.append(tokens[:, _START:].copy())
    return np.concatenate(ids, dtype=np.int64), np.concatenate(offsets)


def _joined_pieces(backend: Tokenizer, text: str) -> Iterator[Ints]:
    start = 0
    tokens = _encode_piece(backend, text, start)
    while start + PIECE_CHARACTERS < len(text):
        start = _next_start(tokens, start + PIECE_CHARACTERS - _OVERLAP_CHARACTERS)
        following = _encode_piece(backend, text, start)
        ours, theirs = _find_seam(tokens, following, start)
        yield tokens[:ours]
        tokens = following[theirs:]
    yield tokens


def _encode_piece(backend: Tokenizer, text: str, start: int) -> Ints:
    (encoding,) = backend.encode_batch([text[start : start + PIECE_CHARACTERS]], add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
    return np.column_stack([np.array(encoding.ids, np.int32), offsets])


def _next_start(tokens: Ints, earliest: int) -> int:
    """Returns a place between two tokens, so that even in a run of one character the next piece keeps in step."""
    starts = tokens[1:, _START]
    places = starts[(starts >= earliest) & (starts >= tokens[:-1, _STOP])]
    if len(places):
        return int(places[0])
    return earliest


def _find_seam(tokens: Ints, following: Ints, start: int) -> tuple[int, int]:
    """Returns the index of the same token in both pieces. If they agree nowhere, the second takes over at `start`."""
    ours, theirs = (_stretches(piece, start) for piece in (tokens, following))
    for stretch, index in ours.items():
        if stretch in theirs:
            return index, theirs[stretch]
    return int(np.count_nonzero(tokens[:, _START] < start)), 0


def _stretches(tokens: Ints, start: int) -> dict[bytes, int]:
    """Returns the index of each stretch of tokens in the middle half of the overlap that begins at `start`."""
    first, last = np.searchsorted(tokens[:, _START], start + _OVERLAP_CHARACTERS // 4 * np.array([1, 3]))
    return {tokens[index : index + _AGREEING_TOKENS].tobytes(): index for index in range(first, last)}
