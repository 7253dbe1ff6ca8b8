"""Rows to samples. Each task has an encoder; this file has their common part, and the one for pretraining and SFT."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isotrain.configs.errors import RowError
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.formats import Document, Tokens, parse_row, select_columns
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer

# What can happen to a row on its way. Nothing is changed or left out without being counted here.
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

Encoded = tuple[Ints, Ints]  # ids and labels


def describe_events(counts: Mapping[str, int]) -> list[str]:
    return [f"{counts[event]:,} {meaning}" for event, meaning in EVENTS.items() if counts.get(event)]


class Encoder:
    """A row is parsed, marked, tokenised in a batch with others, and finished. Only the first two may refuse it."""

    packs = False  # whether samples may share a row
    sequences = 1  # in a sample

    def __init__(self, text_tokenizer: TextTokenizer, vocab_size: int) -> None:
        self.text_tokenizer, self.config, self.vocab_size = text_tokenizer, text_tokenizer.config, vocab_size

    @property
    def codec(self) -> TextTokenizer:  # the released name
        return self.text_tokenizer

    def select(self, names: Sequence[str]) -> list[str]:
        """The columns to read, of those that a file has."""
        raise NotImplementedError

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """The texts of a row, and whatever else `finish` needs."""
        raise NotImplementedError

    def finish(self, texts: list[Encoded], extra: Any, counts: Counter[str]) -> list[Sample]:
        raise NotImplementedError

    def tally(self, samples: Sequence[Sample]) -> dict[str, int]:
        """Counts that the objective needs for the whole step. It finds their sums in `Batch.totals`."""
        return {}

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        if isinstance(text, Document):
            start = len(text.prompt or "")
            return RenderedText((text.prompt or "") + text.text, [(start, start + len(text.text))])
        marked = self.render(text, counts)
        turns = [(at, message) for at, message in enumerate(text.messages) if message["role"] == "assistant"]
        marked.spans = [
            span
            for span, (at, message) in zip(marked.spans, turns, strict=True)
            if at >= text.prompt_length and message.get("weight", 1)
        ]
        return marked

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        if self.text_tokenizer.template is None:
            raise RowError(
                "the row is a chat, but the first rows of the data are not, so no template was set up. "
                "Put the chats in a file of their own, and list it first in data.train_path"
            )
        return self.text_tokenizer.template.render(chat, counts, prompt)

    def enclose(self, text: Encoded, learn_bos: bool = False) -> Encoded:
        """Give text that went through no template one EOS, and one BOS if the tokenizer uses it."""
        ids, labels = text
        bos = self.text_tokenizer.bos if ids[:1].tolist() != self.text_tokenizer.bos else []
        eos = [self.text_tokenizer.eos] if ids[-1:].tolist() != [self.text_tokenizer.eos] else []
        before = bos if learn_bos else [IGNORED] * len(bos)
        return _concatenate(bos, ids, eos), _concatenate(before, labels, eos)


def _concatenate(before: list[int], middle: Ints, after: list[int]) -> Ints:
    return np.concatenate([before, middle, after], dtype=np.int64, casting="unsafe")


class TextEncoder(Encoder):
    packs = True

    def select(self, names: Sequence[str]) -> list[str]:
        return select_columns(names, self.config)

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        example = parse_row(row, self.config)
        if not isinstance(example, Tokens):
            return [example], example
        labels = example.ids if example.labels is None else example.labels[example.labels != IGNORED]
        for values in (example.ids, labels):
            if len(wrong := values[(values < 0) | (values >= self.vocab_size)]):
                raise RowError(
                    f"the token id {wrong[0]} is outside the model's vocabulary of {self.vocab_size}. "
                    "Tokenise the data with this model's tokenizer"
                )
        return [], example

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        marked = super().mark(text, counts)
        if self.config.train_on == "all":
            marked.spans = [(0, len(marked.text))]
        elif self.config.train_on == "last_turn":
            marked.spans = marked.spans[-1:]
        return marked

    def finish(self, texts: list[Encoded], extra: Document | Chat | Tokens, counts: Counter[str]) -> list[Sample]:
        if isinstance(extra, Tokens):
            sample = Sample(extra.ids, extra.ids if extra.labels is None else extra.labels)
            is_raw = np.array_equal(sample.ids[1:], sample.labels[1:])
        elif isinstance(extra, Document):
            is_raw = extra.prompt is None
            sample = Sample(*(self.enclose(texts[0], is_raw) if extra.text or extra.prompt else texts[0]))
        else:
            sample, is_raw = Sample(*texts[0]), False

        limit = self.config.max_seq_len
        if not sample.target_count:
            counts["empty"] += 1
            return []
        if len(sample) <= limit:
            return [sample]
        pieces = [
            Sample(sample.ids[at : at + limit], sample.labels[at : at + limit]) for at in range(0, len(sample), limit)
        ]
        if is_raw:
            counts["split"] += 1
            return pieces
        # The tail of a chat would be an answer with no prompt, so only its start is kept.
        kept = pieces[:1] if pieces[0].target_count else []
        counts["cut" if kept else "too_long"] += 1
        counts["lost_tokens"] += len(sample) - sum(map(len, kept))
        return kept
