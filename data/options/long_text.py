"""Tokenises what can't go to the tokenizer as it is: a long text, and a chat whose messages spell its delimiters."""

import json
import re

import numpy as np
from tokenizers import Tokenizer

from isotrain.data.batch import Ints
from isotrain.data.rows.delimiters import any_of
from isotrain.data.rows.tokenizer import PIECE_CHARACTERS

_OVERLAP_CHARACTERS = 1 << 13
_AGREEING_TOKENS = 16
_ID, _START, _STOP = range(3)  # the columns of a table of tokens
_STAND_IN = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


def encode_in_pieces(backend: Tokenizer, text: str, with_offsets: bool) -> tuple[Ints, Ints]:
    """Returns the text's ids [N], and if asked, where each token starts and stops in it [N, 2].

    The tokenizer needs over a hundred bytes of memory for each byte of text, so it gets pieces that overlap. A piece's
    first and last tokens may be wrong for lack of context, so two are joined where they give the same tokens.
    """
    kept = slice(None) if with_offsets else slice(_START)
    pieces = []
    start = 0
    tokens = _encode_piece(backend, text, start)
    while start + PIECE_CHARACTERS < len(text):
        # It starts between two tokens, so that even in a run of one character the next piece keeps in step.
        earliest, starts = start + PIECE_CHARACTERS - _OVERLAP_CHARACTERS, tokens[1:, _START]
        start = int(next(iter(starts[(starts >= earliest) & (starts >= tokens[:-1, _STOP])]), earliest))
        following = _encode_piece(backend, text, start)
        ours, theirs = _find_seam(tokens, following, start)
        pieces.append(tokens[:ours, kept].copy())
        tokens = following[theirs:]
    table = np.concatenate([*pieces, tokens[:, kept]])
    return table[:, _ID].astype(np.int64), table[:, _START:]


def _encode_piece(backend: Tokenizer, text: str, start: int) -> Ints:
    (encoding,) = backend.encode_batch([text[start : start + PIECE_CHARACTERS]], add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
    return np.column_stack([np.array(encoding.ids, np.int32), offsets])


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


class EscapingTokenizer:
    """This is a copy of the tokenizer that knows the delimiters under other names. Only the real ones are renamed."""

    def __init__(self, backend: Tokenizer, delimiters: list[str]) -> None:
        # A new name is as long as the old, so that offsets stay right.
        self.new_names = {token: _STAND_IN + token[1:] for token in delimiters}
        self.delimiter = re.compile(any_of(delimiters))

        spec = json.loads(backend.to_str())
        for token in spec["added_tokens"]:
            token["content"] = self.new_names.get(token["content"], token["content"])
        if spec["model"]["type"] == "Unigram":  # its vocabulary could match a delimiter as an ordinary piece
            pieces = spec["model"]["vocab"]
            spec["model"]["vocab"] = [[self.new_names.get(piece, piece), score] for piece, score in pieces]
        self.backend = Tokenizer.from_str(json.dumps(spec))

        vocabulary = self.backend.get_vocab()
        self.original_ids = np.arange(max(vocabulary.values()) + 1, dtype=np.int64)  # by the copy's ids
        for token in spec["added_tokens"]:
            self.original_ids[vocabulary[token["content"]]] = token["id"]

    def encode(self, text: str, trusted: str) -> tuple[Ints, Ints]:
        """Returns the ids and their offsets. The real delimiters are those in `trusted`."""
        text = text.replace(_STAND_IN, "\ufffd")
        parts = []
        position = 0
        for match in self.delimiter.finditer(trusted):
            parts += [text[position : match.start()], self.new_names[match[0]]]
            position = match.end()
        ids, offsets = encode_in_pieces(self.backend, "".join([*parts, text[position:]]), with_offsets=True)
        return self.original_ids[ids], offsets
