"""Encodes a chat whose messages spell the template's delimiters, so that those become ordinary text."""

import json
import re

import numpy as np
from tokenizers import Tokenizer

from isotrain.data.batch import Ints
from isotrain.data.options.long_text import encode_in_pieces
from isotrain.data.rows.delimiters import any_of

_STAND_IN = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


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
