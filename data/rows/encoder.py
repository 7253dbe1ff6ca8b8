"""Turns rows into samples. Each task has an encoder; this file has their base class, and the one for text and SFT."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from isotrain.common.errors import RowError
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.delimiters import Span
from isotrain.data.rows.formats import Document, Tokens, parse_row, select_columns, side_columns
from isotrain.data.rows.marks import has_no_weight, is_bad_answer, refuse_row_media, refuse_unused_masks
from isotrain.data.rows.messages import Chat, Message, other_keys
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.data.rows.values import Watched

# These can happen to a row on its way. Nothing is changed or left out without being counted here.
EVENTS = {
    "read": "rows read",
    "broken": "broken rows skipped (data.skip_bad_rows)",
    "filtered": "rows dropped by data.transform",
    "empty": "rows dropped for having nothing to learn",
    "blank": "rows dropped for having an empty question or an empty answer",
    "bad_answer": "rows dropped for marking their answer as bad (label, kto_tag)",
    "no_weight": "rows dropped for having a weight of 0",
    "identical": "pairs dropped for having the same answer twice",
    "too_long": "rows dropped for not fitting data.max_seq_len",
    "cut": "rows cut to data.max_seq_len",
    "lost_tokens": "tokens lost to those drops and cuts",
    "split": "long documents split",
    "passed_over": "long documents whose rest was passed over when the recipe changed",
    "escaped": "chats whose text spells a turn delimiter, encoded as ordinary text",
    "lost_reasoning": "chats whose earlier reasoning the template leaves out (chatml keeps it)",
    "unread_kwargs": "chats with chat_template_kwargs that the template never reads",
    "blank_rejected": "pairs whose rejected answer is empty",
    "other_prompt": "chats whose messages replace the different prompt in another column",
    "other_system": "chats whose system message replaces the different one in another column",
    "other_tools": "prompts whose own tools give way to the different ones of rl.tools and rl.environment",
    "marked_prompt": "chats in which data.train_on overrules the weight of a message other than the assistant's",
    "reread": "lanes resumed on waiting rows that this release reads in another way, or whose file has changed",
}

UNEXPECTED_CHAT = (
    "the row is a chat, but the first rows of the data are not, so no template was set up. "
    "Put the chats in a file of their own, and list it first in data.train_path"
)

Encoded = tuple[Ints, Ints]  # a text's ids and labels


def describe_events(counts: Mapping[str, int]) -> list[str]:
    """Returns a phrase with the count of each of the `EVENTS` that happened. A row counts in its first epoch only."""
    out_of = f", of {counts['read']:,} {EVENTS['read']}" if counts.get("read") else ""
    return [f"{counts[name]:,} {EVENTS[name]}{out_of}" for name in EVENTS if counts.get(name) and name != "read"]


class Encoder:
    """An encoder turns a row into samples, in four stages.

    1. `parse` finds the row's documents or chats, and `screen` says whether to keep the row.
    2. `mark` renders each as text, and marks the spans that are learned.
    3. The tokenizer encodes those texts, together with other rows'.
    4. `finish` makes samples of the ids and labels.

    Only the first two may refuse the row, by raising RowError. `counts` is where a stage counts `EVENTS`.
    """

    packs = False  # whether several samples may share a packed row
    sequences = 1  # how many sequences a sample holds
    zero_label = ""  # see `Decisions`
    unread_phrase = "columns not used"  # what start-up calls those that `unused_columns` gives

    def __init__(self, text_tokenizer: TextTokenizer, vocab_size: int) -> None:
        self.text_tokenizer = text_tokenizer
        self.config = text_tokenizer.config
        self.vocab_size = vocab_size

    def select(self, names: Sequence[str]) -> list[str]:
        """Returns the columns to read, of those that a file has. Raises RowError if they make no known format."""
        raise NotImplementedError

    def side_columns(self, names: Sequence[str]) -> Collection[str]:
        """Returns the names of further columns to read, if a file with the columns `names` has them.

        A row's size decides the order of the data, and these don't add to it. So a column that is newly understood
        belongs here, where it changes no batch of a stored run.
        """
        return ()

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """Returns the texts of a row, and whatever else `finish` needs, which it gets as `extra`."""
        raise NotImplementedError

    def screen(self, row: Watched, texts: list[Document | Chat], counts: Counter[str]) -> bool:
        """Says whether to keep a parsed row, and counts the reason if not. It leaves alone what `parse` has read."""
        return True

    def unused_columns(self, row: Watched) -> list[str]:
        """Returns the columns that made no difference to a row that has been parsed and screened."""
        return row.unused()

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
        rendered.spans = self.learned_spans(text, rendered, counts)
        return rendered

    def learned_spans(self, chat: Chat, rendered: RenderedText, counts: Counter[str]) -> list[Span]:
        """Returns the spans of the assistant's turns after the prompt, less those that have no weight."""
        turn_numbers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        spans = []
        for number, span in zip(turn_numbers, rendered.spans, strict=True):
            if number >= chat.prompt_length and _is_learned(chat.messages[number]):
                spans.append(span)
        if any(message.get("weight") for message in chat.messages if message["role"] != "assistant"):
            counts["marked_prompt"] += 1
        return spans

    def render(self, chat: Chat, counts: Counter[str], prompt: bool = False) -> RenderedText:
        """Puts a chat through the template. With `prompt`, the text ends by opening a turn for the assistant."""
        if self.text_tokenizer.template is None:
            raise RowError(UNEXPECTED_CHAT)
        counts.update(chat.events)
        return self.text_tokenizer.template.render(chat, counts, prompt)

    def enclose(self, text: Encoded, learn_bos: bool = False) -> Encoded:
        """Gives text that went through no template one EOS, and one BOS if the tokenizer uses it."""
        ids, labels = text
        bos = self.text_tokenizer.bos
        if ids[: len(bos)].tolist() == bos:
            bos = []
        eos = [self.text_tokenizer.eos]
        if ids[-1:].tolist() == eos:
            eos = []
        bos_labels = bos if learn_bos else [IGNORED] * len(bos)
        return _concatenate(bos, ids, eos), _concatenate(bos_labels, labels, eos)


def has_blank_question(text: Document | Chat, read_keys: Collection[str]) -> bool:
    """Says whether a chat has a user's message with no text. Plain text may well have no prompt."""
    return isinstance(text, Chat) and any(
        each["role"] == "user" and _is_silent(each, read_keys) for each in text.messages
    )


def has_blank_answer(text: Document | Chat, read_keys: Collection[str]) -> bool:
    """Says whether an answer that would be learned says nothing."""
    if isinstance(text, Document):
        return text.prompt is not None and not text.text
    answers = [message for message in text.messages[text.prompt_length :] if message["role"] == "assistant"]
    return any(answer.get("weight", 1) and _is_silent(answer, read_keys) for answer in answers)


def _is_silent(message: Message, read_keys: Collection[str]) -> bool:
    """`read_keys` are those that the template looks up, in which a message may say something too."""
    if message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content", "lacks_content"}:
        return False
    return not any(name in read_keys for name in other_keys(message))


def contents(texts: list[Document | Chat]) -> list[str]:
    """Returns the prompts of plain texts, and the content of each message."""
    parts = []
    for text in texts:
        parts += [text.prompt or ""] if isinstance(text, Document) else [each["content"] for each in text.messages]
    return parts


def _is_learned(message: Message) -> bool:
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise RowError(
            "a message is marked to be learned in part, or with a weight other than 0 or 1, but a turn is learned in "
            "full or not at all. Give the whole turn a weight of 0 or 1, or tokenise the row and give it labels"
        )
    return bool(weight)


def _all_but_unlearned(chat: Chat, rendered: RenderedText, counts: Counter[str]) -> list[Span]:
    """Returns the spans of all of a chat's text, less the assistant's turns that have no weight."""
    turns = iter(rendered.spans)
    spans = []
    start = 0
    for message in chat.messages:
        if message["role"] == "assistant":
            turn_start, turn_stop = next(turns)
            if not _is_learned(message):
                spans.append((start, turn_start))
                start = turn_stop
    if any(message.get("weight", 1) != 1 for message in chat.messages if message["role"] != "assistant"):
        counts["marked_prompt"] += 1
    spans.append((start, len(rendered.text)))
    return [(start, stop) for start, stop in spans if start < stop]


def _concatenate(before: list[int], middle: Ints, after: list[int]) -> Ints:
    return np.concatenate([before, middle, after], dtype=np.int64, casting="unsafe")  # an empty list counts as floats


class TextEncoder(Encoder):
    """Encodes documents, chats and tokenised rows for pretraining and SFT."""

    packs = True

    def select(self, names: Sequence[str]) -> list[str]:
        return select_columns(names, self.config)

    def side_columns(self, names: Sequence[str]) -> Collection[str]:
        return side_columns(names, self.config)

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        example = parse_row(row, self.config)
        if not isinstance(example, Tokens):
            return [example], example
        self._check_vocabulary(example.ids)
        self._check_vocabulary(example.targets)
        return [], example

    def screen(self, row: Watched, texts: list[Document | Chat], counts: Counter[str]) -> bool:
        # Beside a document, a label is its class, an image its illustration, and a weight may be in kilograms.
        if any(isinstance(text, Document) and text.prompt is None for text in texts):
            return True
        refuse_row_media(row, contents(texts))
        refuse_unused_masks(row, row.unused())
        if is_bad_answer(row, row.used, self.zero_label):
            counts["bad_answer"] += 1
            return False
        if has_no_weight(row, row.used):
            counts["no_weight"] += 1
            return False
        keys = self.text_tokenizer.message_keys
        if any(has_blank_question(text, keys) or has_blank_answer(text, keys) for text in texts):
            counts["blank"] += 1
            return False
        return True

    def mark(self, text: Document | Chat, counts: Counter[str]) -> RenderedText:
        rendered = super().mark(text, counts)
        if isinstance(text, Document) and self.config.train_on == "all":
            rendered.spans = [(0, len(rendered.text))]
        return rendered

    def learned_spans(self, chat: Chat, rendered: RenderedText, counts: Counter[str]) -> list[Span]:
        if self.config.train_on == "all":
            return _all_but_unlearned(chat, rendered, counts)
        spans = super().learned_spans(chat, rendered, counts)
        if self.config.train_on == "last_turn":
            return spans[-1:]
        return spans

    def finish(self, texts: list[Encoded], extra: Document | Chat | Tokens, counts: Counter[str]) -> list[Sample]:
        if isinstance(extra, Tokens):
            return self._finish_tokens(extra, counts)
        ids, labels = texts[0]
        # Raw text has no prompt, so any piece of it can be learned on its own.
        is_raw_text = isinstance(extra, Document) and extra.prompt is None
        if isinstance(extra, Document) and (extra.text or extra.prompt):
            ids, labels = self.enclose(texts[0], is_raw_text)
        return self._fit(Sample(ids, labels), is_raw_text, counts)

    def _finish_tokens(self, tokens: Tokens, counts: Counter[str]) -> list[Sample]:
        """Makes a sample of each document in the row, so that none attends to another."""
        labels = tokens.ids if tokens.labels is None else tokens.labels
        documents = []
        for start, stop in itertools.pairwise([0, *tokens.starts, len(tokens.ids)]):
            documents.append(Sample(tokens.ids[start:stop], labels[start:stop]))
        documents = [document for document in documents if document.target_count]
        if not documents:
            counts["empty"] += 1
        samples = []
        for document in documents:
            is_raw_text = np.array_equal(document.ids[1:], document.labels[1:])
            samples += self._fit(document, is_raw_text, counts)
        return samples

    def _fit(self, sample: Sample, is_raw_text: bool, counts: Counter[str]) -> list[Sample]:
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
            return [piece for piece in pieces if piece.target_count]  # nothing predicts a piece's first token
        # The tail of a chat would be an answer with no prompt, so only its start is kept.
        if pieces[0].target_count:
            counts.update(cut=1, lost_tokens=len(sample) - limit)
            return pieces[:1]
        counts.update(too_long=1, lost_tokens=len(sample))
        return []
