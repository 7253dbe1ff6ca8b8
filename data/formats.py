"""Row formats for pretraining and SFT: which columns make a sample, and of what kind."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.container import Row
from isotrain.data.messages import Chat, Message, structured, to_chat, to_messages

IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"
CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_EXTRAS = (*CHAT_EXTRAS, *_MASKS, "input", "context", "history", "labels", "attention_mask")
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
# The first format whose columns a row has is the one it is read in.
_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "auto": [("input_ids",), *_CHATS, *_EXCHANGES, *_TEXTS],
    "plaintext": [*_TEXTS],
    "conversation": [*_CHATS, *_EXCHANGES],
    "prompt_completion": [*_EXCHANGES],
    "tokenized": [("input_ids",)],
}


@dataclass
class Document:
    """Text that goes through no template. All of it is learned, or what follows a prompt."""

    text: str
    prompt: str | None = None


@dataclass
class Tokens:
    ids: Ints
    labels: Ints | None


def match_format(names: Collection[str], formats: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    if matches := [columns for columns in formats if all(column in names for column in columns)]:
        return matches
    if formats is _FORMATS["auto"] and ("chosen" in names or "preferred_output" in names):
        raise RowError(IS_A_PAIR)
    raise RowError(
        f"the columns found ({', '.join(map(str, names))[:300] or 'none'}) make no known format "
        f"({', '.join('+'.join(columns) for columns in formats)}). Name the columns to read in data.text_keys"
    )


def filled(row: Row) -> list[str]:
    return [name for name, value in row.items() if value is not None]


def text_formats(config: DataConfig) -> list[tuple[str, ...]]:
    return [tuple(config.text_keys)] if config.text_keys else _FORMATS[config.data_type]


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    needed = {column for columns in match_format(names, text_formats(config)) for column in columns}
    return [name for name in names if name in needed or name in _EXTRAS or name in ("chosen", "rejected")]


def parse_row(row: Row, config: DataConfig) -> Document | Chat | Tokens:
    columns = match_format(filled(row), text_formats(config))[0]
    kind, first = config.data_type, row[columns[0]]
    if kind == "plaintext":
        return Document("\n\n".join(as_text(row, column) for column in columns))
    holds_ids = isinstance(first, list) and first and isinstance(first[0], int)
    if kind == "tokenized" or (kind == "auto" and (holds_ids or columns[0] == "input_ids")):
        return _tokens(row, columns[0], columns[1] if len(columns) > 1 else "labels")
    if len(columns) == 2:
        return _exchange(row, columns, kind)
    if kind == "auto" and columns not in _CHATS and not is_conversation(first):
        return Document(as_text(row, columns[0]))
    messages = to_messages(first, columns[0])
    if row.get("chosen") and row.get("rejected") and messages[-1]["role"] != "assistant":
        raise RowError(IS_A_PAIR)
    return to_chat(messages, row)


def is_conversation(value: Any) -> bool:
    """Messages, also when a CSV file holds them as JSON text."""
    if isinstance(value, str):
        return value.startswith("[") and "".join(value[:40].split()).startswith(
            ('[{"role":', '[{"from":', '[{"content":')
        )
    return isinstance(value, list | dict)


def as_text(row: Row, column: str) -> str:
    value = row[column]
    if not isinstance(value, str) and type(value) not in (int, float):
        raise RowError(f"{column} must be text, not {brief(value)}")
    return str(value)


def as_messages(row: Row, column: str, role: str) -> list[Message]:
    """A column of messages, or of text that `role` spoke."""
    if is_conversation(row[column]):
        return to_messages(row[column], column)
    return to_messages(as_text(row, column), column, role)


def prompt_messages(row: Row, column: str) -> list[Message]:
    """A prompt with what Alpaca and its relatives keep beside it: earlier exchanges, and an input."""
    messages = as_messages(row, column, "user")
    if column in ("instruction", "question") and not is_conversation(row[column]):
        extras = [as_text(row, name) for name in ("input", "context") if row.get(name)]
        messages[0]["content"] = "\n\n".join(filter(None, [messages[0]["content"], *extras]))
    history = structured(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError(f"history must be a list of [question, answer] pairs, not {brief(history)}")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return (to_messages(earlier, "history") if earlier else []) + messages


def _exchange(row: Row, columns: tuple[str, ...], kind: str) -> Document | Chat:
    prompt, answer = columns
    is_raw = kind == "prompt_completion" or (kind == "auto" and columns == ("prompt", "completion"))
    has_messages = is_conversation(row[prompt]) or is_conversation(row[answer])
    if is_raw and not has_messages:
        return Document(as_text(row, answer), as_text(row, prompt))
    asked = prompt_messages(row, prompt)
    return to_chat(asked + as_messages(row, answer, "assistant"), row, len(asked) if has_messages else 0)


def _tokens(row: Row, ids_column: str, labels_column: str) -> Tokens:
    ids = _integers(row, ids_column)
    names = [name for name in (labels_column, "attention_mask", *_MASKS) if row.get(name) not in (None, "")]
    given = {name: _integers(row, name) for name in names}
    for name, values in given.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} entries and {ids_column} has {len(ids)}. Give one for each token")
    labels = given.get(labels_column)
    for name in given.keys() & _MASKS:
        labels = np.where(given[name] != 0, ids if labels is None else labels, IGNORED)
    real = given.get("attention_mask", np.ones_like(ids)) != 0
    return Tokens(ids[real], None if labels is None else labels[real])


def _integers(row: Row, column: str) -> Ints:
    value = structured(row[column], column)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")
    return array.astype(np.int64)
