"""Turns rows into samples. Each task has an encoder; this file has their base class, and the one for text and SFT."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import RowError
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.formats import Document, Tokens, parse_row, select_columns
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer

# These can happen to a row on its way. Nothing is changed or left out without being counted here.
EVENTS = {
    "broken": "broken rows skipped (data.skip_bad_rows)",
    "empty": "rows dropped for having nothing to learn",
    "identical": "pairs dropped for having the same answer twice",
    "too_long": "rows dropped for not fitting data.max_seq_len",
    "cut": "rows cut to data.max_seq_len",
    "lost_tokens": "tokens lost to those drops and cuts",
    "split": "long documents split",
    "escaped": "chats whose text spells a turn delimiter, encoded as ordinary text",
    "lost_reasoning": "chats whose earlier reasoning the template leaves out (chatml keeps it)",
}

Encoded = tuple[Ints, Ints]  # a text's ids and labels


def describe_events(counts: Mapping[str, int]) -> list[str]:
    """Returns a phrase with the count of each of the `EVENTS` that happened."""
    return [f"{counts[event]:,} {meaning}" for event, meaning in EVENTS.items() if counts.get(event)]


class Encoder:
    """An encoder turns a row into samples, in four stages.

    1. `parse` finds the row's documents or chats.
    2. `mark` renders each as text, and marks the spans that are learned.
    3. The tokenizer encodes those texts, together with other rows'.
    4. `finish` makes samples of the ids and labels.

    Only the first two may refuse the row, by raising RowError. `counts` is where a stage counts `EVENTS`.
    """

    packs = False  # whether several samples may share a packed row
    sequences = 1  # how many sequences a sample holds

    @renamed_argument("codec", "text_tokenizer")
    def __init__(self, text_tokenizer: TextTokenizer, vocab_size: int) -> None:
        self.text_tokenizer = text_tokenizer
        self.config = text_tokenizer.config
        self.vocab_size = vocab_size

    @property
    def codec(self) -> TextTokenizer:  # the released name
        return self.text_tokenizer

    def select(self, names: Sequence[str]) -> list[str]:
        """Returns the columns to read, of those that a file has. Raises RowError if they make no known format."""
        raise NotImplementedError

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """Returns the texts of a row, and whatever else `finish` needs, which it gets as `extra`."""
        raise NotImplementedError

    def finish(self, texts: list[Encoded], extra: Any, counts: Counter[str]) -> list[Sample]:
        """Returns the samples that a row's tokenised texts make. Returning none drops the row."""
        raise NotImplementedError

    def tally(self, samples: Sequence[Sample]) -> dict[str, int]:
        """Returns counts that the objective needs for the whole step. It finds their sums in `Batch.totals`."""
        return {}

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        """Renders a text, and marks what is learned: a document after its prompt, or the assistant's turns."""
        if isinstance(text, Document):
            prompt = text.prompt or ""
            full_text = prompt + text.text
            return RenderedText(full_text, [(len(prompt), len(full_text))])

        rendered = self.render(text, counts)
        turn_numbers = [number for number, message in enumerate(text.messages) if message["role"] == "assistant"]
        learned_spans = []
        for number, span in zip(turn_numbers, rendered.spans, strict=True):
            if number >= text.prompt_length and text.messages[number].get("weight", 1):
                learned_spans.append(span)
        rendered.spans = learned_spans
        return rendered

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """Puts a chat through the template. With `prompt`, the text ends by opening a turn for the assistant."""
        if self.text_tokenizer.template is None:
            raise RowError(
                "the row is a chat, but the first rows of the data are not, so no template was set up. "
                "Put the chats in a file of their own, and list it first in data.train_path"
            )
        return self.text_tokenizer.template.render(chat, counts, prompt)

    def enclose(self, text: Encoded, learn_bos: bool = False) -> Encoded:
        """Gives text that went through no template one EOS, and one BOS if the tokenizer uses it."""
        ids, labels = text
        bos = self.text_tokenizer.bos
        if ids[:1].tolist() == bos:
            bos = []
        eos = [self.text_tokenizer.eos]
        if ids[-1:].tolist() == eos:
            eos = []
        bos_labels = bos if learn_bos else [IGNORED] * len(bos)
        return _concatenate(bos, ids, eos), _concatenate(bos_labels, labels, eos)


def _concatenate(before: list[int], middle: Ints, after: list[int]) -> Ints:
    return np.concatenate([before, middle, after], dtype=np.int64, casting="unsafe")  # an empty list counts as floats


class TextEncoder(Encoder):
    """Encodes documents, chats and tokenised rows for pretraining and SFT."""

    packs = True

    def select(self, names: Sequence[str]) -> list[str]:
        return select_columns(names, self.config)

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        example = parse_row(row, self.config)
        if not isinstance(example, Tokens):
            return [example], example
        self._check_vocabulary(example.ids)
        self._check_vocabulary(example.targets)
        return [], example

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        rendered = super().mark(text, counts)
        if self.config.train_on == "all":
            rendered.spans = [(0, len(rendered.text))]
        elif self.config.train_on == "last_turn":
            rendered.spans = rendered.spans[-1:]
        return rendered

    def finish(self, texts: list[Encoded], extra: Document | Chat | Tokens, counts: Counter[str]) -> list[Sample]:
        # Raw text has no prompt, so any piece of it can be learned on its own.
        if isinstance(extra, Tokens):
            ids = extra.ids
            labels = ids if extra.labels is None else extra.labels
            is_raw_text = np.array_equal(ids[1:], labels[1:])
        else:
            ids, labels = texts[0]
            is_raw_text = isinstance(extra, Document) and extra.prompt is None
            if isinstance(extra, Document) and (extra.text or extra.prompt):
                ids, labels = self.enclose(texts[0], is_raw_text)

        sample = Sample(ids, labels)
        if not sample.target_count:
            counts["empty"] += 1
            return []
        if len(sample) <= self.config.max_seq_len:
            return [sample]
        return self._shorten(sample, is_raw_text, counts)

    def _check_vocabulary(self, ids: Ints) -> None:
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if len(outside):
            raise RowError(
                f"the token id {outside[0]} is outside the model's vocabulary of {self.vocab_size}. "
                "Tokenise the data with this model's tokenizer"
            )

    def _shorten(self, sample: Sample, is_raw_text: bool, counts: Counter[str]) -> list[Sample]:
        """Splits raw text that is too long into pieces. Anything else is cut, or dropped if no target is left."""
        limit = self.config.max_seq_len
        pieces = []
        for start in range(0, len(sample), limit):
            pieces.append(Sample(sample.ids[start : start + limit], sample.labels[start : start + limit]))
        if is_raw_text:
            counts["split"] += 1
            return pieces
        # The tail of a chat would be an answer with no prompt, so only its start is kept.
        if pieces[0].target_count:
            counts.update(cut=1, lost_tokens=len(sample) - limit)
            return pieces[:1]
        counts.update(too_long=1, lost_tokens=len(sample))
        return []
