"""Row formats for pretraining and SFT: which columns make a sample, and of what kind."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import Chat, Message, structured, to_chat, to_messages

IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"
CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_EXTRAS = (*CHAT_EXTRAS, *_MASKS, "input", "context", "history", "completion", "labels", "attention_mask")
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
    if messages[-1]["role"] != "assistant":
        if row.get("completion"):
            return _exchange(row, (columns[0], "completion"), kind)
        if row.get("chosen") and row.get("rejected"):
            raise RowError(IS_A_PAIR)
    return to_chat(messages, row)


def is_conversation(value: Any) -> bool:
    """Messages, also when a CSV file holds them as JSON text, or as Python's, which is then refused."""
    if isinstance(value, str):
        return value.startswith("[") and "".join(value[:40].replace("'", '"').split()).startswith(
            ('[{"role":', '[{"from":', '[{"content":')
        )
    return isinstance(value, list | dict)


def as_text(row: Row, column: str) -> str:
    value = row[column]
    if not isinstance(value, str) and type(value) is not int and not (type(value) is float and math.isfinite(value)):
        raise RowError(f"{column} must be text, not {brief(value)}")
    return str(value)


def as_messages(row: Row, column: str, role: str) -> list[Message]:
    """A column of messages, or of text that `role` spoke."""
    if is_conversation(row[column]):
        return to_messages(row[column], column)
    return to_messages(as_text(row, column), column, role)


def _with_input(row: Row, column: str) -> str:
    """Alpaca and its relatives keep a part of the prompt in another column. NaN is how pandas leaves that empty."""
    names = ("input", "context") if column in ("instruction", "question") else ()
    extras = [as_text(row, name) for name in names if row.get(name) not in (None, []) and row[name] == row[name]]
    return "\n\n".join(filter(None, [as_text(row, column), *extras]))


def plain_prompt(row: Row, column: str, kind: str) -> str:
    """A prompt that goes through no template."""
    text = _with_input(row, column)
    for name in ("system", "system_prompt") if kind == "auto" else ():
        if isinstance(row.get(name), str) and row[name].strip() not in text:
            raise RowError(
                f"{column} is plain text, which has no place for the row's {name}. Set data.data_type to "
                "conversation to use it, or to prompt_completion to leave it out"
            )
    return text


def prompt_messages(row: Row, column: str) -> list[Message]:
    """A prompt, after the earlier exchanges that Alpaca keeps beside it."""
    value = row[column] if is_conversation(row[column]) else [{"role": "user", "content": _with_input(row, column)}]
    messages = to_messages(value, column)
    history = structured(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError(f"history must be a list of [question, answer] pairs, not {brief(history)}")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return (to_messages(earlier, "history") if earlier else []) + messages


def lead_in(asked: list[Message], answer: list[Message]) -> list[Message]:
    """The part of a prompt that goes before an answer's messages, which may repeat all of it, its end, or none."""
    if not asked or answer[0]["role"] in ("assistant", "tool"):
        return asked[:-1] if asked[-1:] == answer[:1] else asked
    for start in range(len(asked)):
        if asked[start:] == answer[: len(asked) - start]:
            return asked[:start]
    if asked[-1]["role"] == "assistant" and answer[0] not in asked:
        return asked
    return [x for x in asked[:1] if x["role"] == "system" != answer[0]["role"]]


def _exchange(row: Row, columns: tuple[str, ...], kind: str) -> Document | Chat:
    prompt, answer = columns
    is_raw = kind == "prompt_completion" or (kind == "auto" and columns == ("prompt", "completion"))
    has_messages = is_conversation(row[prompt]) or is_conversation(row[answer])
    if is_raw and not has_messages:
        return Document(as_text(row, answer), plain_prompt(row, prompt, kind))
    asked, answered = prompt_messages(row, prompt), as_messages(row, answer, "assistant")
    context = row.get("context") if "context" not in columns and not has_messages else None
    if isinstance(context, str) and context.strip() not in asked[-1]["content"]:
        asked[-1]["content"] += f"\n\n{context}"
    earlier = lead_in(asked, answered)
    messages = earlier + answered
    holds_prompt = messages[: len(asked)] == asked and len(messages) > len(asked)
    return to_chat(messages, row, len(asked if holds_prompt else earlier) if has_messages else 0)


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
