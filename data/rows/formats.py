"""Knows the row formats for pretraining and SFT, also tokenised ones: which columns make a sample, and of what kind."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isotrain.common.errors import Misread, RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.files.container import Row
from isotrain.data.rows.columns import (
    CHAT_EXTRAS,
    CHAT_SIDE_COLUMNS,
    as_messages,
    as_text,
    begins_like_messages,
    format_of,
    formats_among,
    holds_messages,
    is_message,
    lead_in,
    match_format,
    plain_prompt,
    prompt_messages,
    repeats,
    to_chat,
    unknown_format,
    without_weights,
)
from isotrain.data.rows.marks import LIKE_A_MASK, MEDIA, ROW_WEIGHTS, VERDICTS
from isotrain.data.rows.messages import Chat, to_messages
from isotrain.data.rows.values import Watched as Watched
from isotrain.data.rows.values import is_blank, maybe_structured, mostly, peek
from isotrain.data.rows.values import structured as structured

MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
PACKING = ("position_ids", "seq_lengths")  # these say where the documents of a packed row begin

_NUMBERS = re.compile(r"\[?\s*\d[\d\s,]*\]?")
IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"
# These columns are read beside those of a format. The last two only serve to recognise preference data.
_EXTRAS = (
    *CHAT_EXTRAS,
    *MASKS[:3],
    *("input", "context", "history", "completion", "labels", "attention_mask", "chosen", "rejected"),
)
_PAIR_COLUMNS = ("chosen", "preferred_output", "chosen_messages", "chosen_response")

# A format is the names of its columns.
_CHATS = [("messages",), ("conversations",), ("conversation",)]
_EXCHANGES = [
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("question", "answer"),
    ("question", "response"),
    ("problem", "answer"),
    ("input", "output"),
]
_TEXTS = [("text",), ("content",)]
_LAST_RESORTS = [("contents",), ("history",)]  # these are chats, but beside another format they mean something else
_EXCHANGE_COLUMNS = set[str]().union(*_EXCHANGES)
# These are the formats of each `data.data_type`. A row is read in the first one whose columns it has.
_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "auto": [("input_ids",), *_CHATS, *_EXCHANGES, *_TEXTS, *_LAST_RESORTS],
    "plaintext": [*_TEXTS],
    "conversation": [*_CHATS, *_EXCHANGES, *_LAST_RESORTS],
    "prompt_completion": [*_EXCHANGES],
    "tokenized": [("input_ids",)],
}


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
    if labels is not None and _repeats(labels[:-1], ids[1:]) and not _repeats(labels[:-1], ids[:-1]):
        raise Misread(f"{labels_column} is {ids_column} shifted by one, which isotrain does itself. Give it unshifted")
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
        array = np.array(None)
    is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and np.array_equal(array, np.rint(array)))
    if array.ndim != 1 or not is_whole:
        raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")
    return array.astype(np.int64)


@dataclass
class Document:
    """A document is text that goes through no template. `text` is learned, and a `prompt` before it is not."""

    text: str
    prompt: str | None = None


def text_formats(config: DataConfig) -> list[tuple[str, ...]]:
    """Returns the formats that a recipe allows."""
    if config.text_keys:
        return [tuple(config.text_keys)]
    return _FORMATS[config.data_type]


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the columns of a file that hold what `parse_row` reads."""
    needed = set(_EXTRAS).union(*_matching_formats(names, config))
    return [name for name in names if name in needed]


def side_columns(names: Sequence[str], config: DataConfig) -> Collection[str]:
    """Returns the names of the further columns that matter to a file with these. See `Encoder.side_columns`."""
    if config.data_type == "plaintext":
        return ()
    formats = [columns for columns in _matching_formats(names, config) if columns not in _TEXTS]
    if not formats:
        return ("role",)
    side = [*CHAT_SIDE_COLUMNS, *ROW_WEIGHTS, *VERDICTS, *MEDIA, *PACKING, *filter(LIKE_A_MASK.search, names)]
    # These two can be large, so they are read only beside the formats that have a use for them.
    if any(len(columns) == 1 and columns != ("input_ids",) for columns in formats):
        side.append("prompt")
    if ("contents",) in formats:
        side.append("completions")
    return side


def parse_row(row: Row, config: DataConfig) -> Document | Chat | Tokens:
    """Reads a row in the first format that it matches."""
    data_type = config.data_type
    columns = format_of(row, lambda names: _matching_formats(names, config))
    if data_type == "plaintext":
        return Document("\n\n".join(as_text(row, column) for column in columns))

    column = columns[0]
    value = row[column]
    holds_ids = column == "input_ids" or (isinstance(value, list) and value and isinstance(value[0], int | float))
    if data_type == "tokenized" or (data_type == "auto" and holds_ids):
        labels_column = columns[1] if len(columns) > 1 else "labels"
        return parse_tokens(row, column, labels_column)
    if len(columns) == 2:
        return _parse_exchange(row, columns, data_type)
    if column == "content" and not config.text_keys and is_message(row):
        raise RowError(
            "the row is one message of a chat. Put a chat's messages in one list, "
            "or set data.data_type to plaintext to learn each as a document"
        )

    if columns in _TEXTS and isinstance(value, str):  # a document may well be about messages
        is_chat = mostly(row, column, _is_json_chat)
    else:
        is_chat = columns in _CHATS or holds_messages(row, column) or (column == "history" and not config.text_keys)
    if data_type == "auto" and not is_chat:
        if config.text_keys and mostly(row, column, _is_numbers):
            raise Misread(
                f"{column} holds only numbers. If they are token ids, give a list of them in each row and set "
                "data.data_type to tokenized. If they are text, set it to plaintext"
            )
        return Document(as_text(row, column))
    return _parse_chat(row, column, data_type)


def _is_json_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and begins_like_messages(value))


def _is_numbers(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(_NUMBERS.fullmatch(value)))


def _matching_formats(names: Collection[str], config: DataConfig) -> list[tuple[str, ...]]:
    """Returns the formats that a recipe allows, and whose columns are all among `names`."""
    formats = text_formats(config)
    if config.text_keys:
        return match_format(names, formats)
    matches = formats_among(names, formats)
    usual = [columns for columns in matches if columns not in _LAST_RESORTS]
    if usual:
        return usual
    if config.data_type == "auto" and any(name in names for name in _PAIR_COLUMNS):
        raise RowError(IS_A_PAIR)
    if matches and _EXCHANGE_COLUMNS.isdisjoint(names):  # beside half an exchange, a history is not the whole chat
        return matches
    if "segments" in names:
        raise RowError("segments can't be read. Give a prompt and a completion, or input_ids and labels")
    if "completions" in names and "labels" in names:
        raise RowError("this is stepwise data, which judges each step. Join the good steps into a column completion")
    raise unknown_format(names, formats)


def _parse_chat(row: Row, column: str, data_type: str) -> Document | Chat:
    """Reads a row that has its messages in one column."""
    messages = to_messages(row[column], column)
    if messages[-1]["role"] != "assistant":  # the answer may be in another column
        if row.get("completion"):
            return _parse_exchange(row, (column, "completion"), data_type)
        if (peek(row, "chosen") and peek(row, "rejected")) or (column == "contents" and peek(row, "completions")):
            raise RowError(IS_A_PAIR)
    if column == "prompt" or is_blank(peek(row, "prompt")):
        return to_chat(messages, row)

    # Many data sets repeat the first question in `prompt`, and some have it only there.
    try:
        asked = as_messages(row, "prompt", "user")
    except RowError:  # it is something else, such as token ids, and the messages are whole without it
        chat = to_chat(messages, row)
        chat.events.append("other_prompt")
        return chat
    if repeats(messages, asked):
        return to_chat(messages, row)
    system = []
    if len(messages) > 1 and messages[0]["role"] == "system" and asked[0]["role"] != "system":
        system = [messages.pop(0)]
    earlier = system + lead_in(asked, messages)
    return to_chat(earlier + messages, row, len(earlier), asked)


def _parse_exchange(row: Row, columns: tuple[str, ...], data_type: str) -> Document | Chat:
    """Reads a row that has its prompt in one column and its answer in another."""
    prompt_column, answer_column = columns
    is_plain = data_type == "prompt_completion" or (data_type == "auto" and columns == ("prompt", "completion"))
    has_messages = holds_messages(row, prompt_column) or holds_messages(row, answer_column)
    if is_plain and not has_messages:
        return Document(as_text(row, answer_column), plain_prompt(row, prompt_column, data_type, columns))

    prompt = prompt_messages(row, prompt_column, columns)
    answer = as_messages(row, answer_column, "assistant")
    earlier = lead_in(prompt, answer)
    messages = earlier + answer

    if not has_messages:
        prompt_length = 0  # so the answers in Alpaca's history are learned too
    elif len(messages) > len(prompt) and without_weights(messages[: len(prompt)]) == without_weights(prompt):
        prompt_length = len(prompt)
    else:
        prompt_length = len(earlier)
    return to_chat(messages, row, prompt_length, prompt)
