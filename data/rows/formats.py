"""Knows the row formats for pretraining and SFT: which columns make a sample, and of what kind."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import Chat, Message, is_nan, structured, to_chat, to_messages

IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"
CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# These columns are read beside those of a format. The last two only serve to recognise preference data.
_EXTRAS = (
    *CHAT_EXTRAS,
    *_MASKS,
    *("input", "context", "history", "completion", "labels", "attention_mask", "chosen", "rejected"),
)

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
# These are the formats of each `data.data_type`. A row is read in the first one whose columns it has.
_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "auto": [("input_ids",), *_CHATS, *_EXCHANGES, *_TEXTS],
    "plaintext": [*_TEXTS],
    "conversation": [*_CHATS, *_EXCHANGES],
    "prompt_completion": [*_EXCHANGES],
    "tokenized": [("input_ids",)],
}


@dataclass
class Document:
    """A document is text that goes through no template. `text` is learned, and a `prompt` before it is not."""

    text: str
    prompt: str | None = None


@dataclass
class Tokens:
    """These are the tokens of a row that was tokenised beforehand. Without `labels`, all of them are learned."""

    ids: Ints
    labels: Ints | None

    @property
    def targets(self) -> Ints:
        if self.labels is None:
            return self.ids
        learned: Ints = self.labels[self.labels != IGNORED]
        return learned


def match_format(names: Collection[str], formats: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Returns the formats whose columns are all among `names`. Raises RowError if there is none."""
    present = set(names)
    matches = [columns for columns in formats if present.issuperset(columns)]
    if matches:
        return matches
    if formats is _FORMATS["auto"] and ("chosen" in names or "preferred_output" in names):
        raise RowError(IS_A_PAIR)
    found = ", ".join(map(str, names))[:300] or "none"
    known = ", ".join(map("+".join, formats))
    raise RowError(
        f"the columns found ({found}) make no known format ({known}). Name the columns to read in data.text_keys"
    )


def filled(row: Row) -> list[str]:
    """Returns the names of a row's columns that aren't null."""
    return [name for name, value in row.items() if value is not None]


def text_formats(config: DataConfig) -> list[tuple[str, ...]]:
    """Returns the formats that a recipe allows."""
    if config.text_keys:
        return [tuple(config.text_keys)]
    return _FORMATS[config.data_type]


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the columns of a file that `parse_row` may look at."""
    needed = set(_EXTRAS).union(*match_format(names, text_formats(config)))
    return [name for name in names if name in needed]


def parse_row(row: Row, config: DataConfig) -> Document | Chat | Tokens:
    """Reads a row in the first format that it matches."""
    data_type = config.data_type
    columns = match_format(filled(row), text_formats(config))[0]
    if data_type == "plaintext":
        return Document("\n\n".join(as_text(row, column) for column in columns))

    column = columns[0]
    value = row[column]
    holds_ids = column == "input_ids" or (isinstance(value, list) and value and isinstance(value[0], int))
    if data_type == "tokenized" or (data_type == "auto" and holds_ids):
        labels_column = columns[1] if len(columns) > 1 else "labels"
        return _parse_tokens(row, column, labels_column)
    if len(columns) == 2:
        return _parse_exchange(row, columns, data_type)
    if data_type == "auto" and columns not in _CHATS and not is_conversation(value):
        return Document(as_text(row, column))

    messages = to_messages(value, column)
    if messages[-1]["role"] != "assistant":  # the answer may be in another column
        if row.get("completion"):
            return _parse_exchange(row, (column, "completion"), data_type)
        if row.get("chosen") and row.get("rejected"):
            raise RowError(IS_A_PAIR)
    return to_chat(messages, row)


def is_conversation(value: Any) -> bool:
    """Says whether a value holds messages.

    A CSV file holds them as JSON text. Python's spelling of that counts too, so that it is refused and not learned.
    """
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not value.startswith("["):
        return False
    beginning = value[:40].replace("'", '"')
    without_spaces = "".join(beginning.split())
    return without_spaces.startswith(('[{"role":', '[{"from":', '[{"content":'))


def as_text(row: Row, column: str) -> str:
    """Returns a column that holds text or a number, as text."""
    value = row[column]
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not isinstance(value, str) and not is_number:
        raise RowError(f"{column} must be text, not {brief(value)}")
    return str(value)


def as_messages(row: Row, column: str, role: str) -> list[Message]:
    """Returns a column as messages. If it holds text, that is one message from `role`."""
    if is_conversation(row[column]):
        return to_messages(row[column], column)
    return to_messages(as_text(row, column), column, role)


def plain_prompt(row: Row, column: str, kind: str) -> str:
    """Returns a prompt that goes through no template. `kind` is the recipe's `data.data_type`."""
    text = _prompt_with_input(row, column)
    if kind == "auto":
        for name in ("system", "system_prompt"):
            if isinstance(row.get(name), str) and row[name].strip() not in text:
                raise RowError(
                    f"{column} is plain text, which has no place for the row's {name}. Set data.data_type to "
                    "conversation to use it, or to prompt_completion to leave it out"
                )
    return text


def prompt_messages(row: Row, column: str) -> list[Message]:
    """Returns a prompt as messages, after the earlier exchanges that Alpaca keeps in `history`."""
    if is_conversation(row[column]):
        messages = to_messages(row[column], column)
    else:
        messages = to_messages(_prompt_with_input(row, column), column, "user")
    return _history_messages(row) + messages


def lead_in(asked: list[Message], answer: list[Message]) -> list[Message]:
    """Returns the messages of the prompt `asked` that must go before `answer`, so that none is there twice.

    An answer's messages may repeat all of the prompt, its end, or none of it.
    """
    if not asked:
        return asked
    first = answer[0]
    if first["role"] in ("assistant", "tool"):  # the answer is only the reply
        if asked[-1] == first:
            return asked[:-1]
        return asked
    for start in range(len(asked)):  # the answer begins with the prompt from `start` on
        if asked[start:] == answer[: len(asked) - start]:
            return asked[:start]
    if asked[-1]["role"] == "assistant" and first not in asked:  # the answer goes on with a new question
        return asked
    # The answer has its own version of the prompt, and can only lack the system message.
    if asked[0]["role"] == "system" and first["role"] != "system":
        return asked[:1]
    return []


def _prompt_with_input(row: Row, column: str) -> str:
    """Returns a prompt with the part that Alpaca and its relatives keep in another column."""
    extras = []
    if column in ("instruction", "question"):
        for name in ("input", "context"):
            value = row.get(name)
            if value not in (None, []) and not is_nan(value):  # NaN is how pandas leaves a cell empty
                extras.append(as_text(row, name))
    parts = [as_text(row, column), *extras]
    return "\n\n".join(filter(None, parts))


def _history_messages(row: Row) -> list[Message]:
    history = structured(row.get("history"), "history")
    if not history:
        return []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError(f"history must be a list of [question, answer] pairs, not {brief(history)}")
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return to_messages(messages, "history")


def _parse_exchange(row: Row, columns: tuple[str, ...], data_type: str) -> Document | Chat:
    """Reads a row that has its prompt in one column and its answer in another."""
    prompt_column, answer_column = columns
    is_plain = data_type == "prompt_completion" or (data_type == "auto" and columns == ("prompt", "completion"))
    has_messages = is_conversation(row[prompt_column]) or is_conversation(row[answer_column])
    if is_plain and not has_messages:
        return Document(as_text(row, answer_column), plain_prompt(row, prompt_column, data_type))

    prompt = prompt_messages(row, prompt_column)
    answer = as_messages(row, answer_column, "assistant")
    if not has_messages and "context" not in columns:
        context = row.get("context")
        if isinstance(context, str) and context.strip() not in prompt[-1]["content"]:
            prompt[-1]["content"] += f"\n\n{context}"
    earlier = lead_in(prompt, answer)
    messages = earlier + answer

    if not has_messages:
        prompt_length = 0  # so the answers in Alpaca's history are learned too
    elif messages[: len(prompt)] == prompt and len(messages) > len(prompt):
        prompt_length = len(prompt)
    else:
        prompt_length = len(earlier)
    return to_chat(messages, row, prompt_length)


def _parse_tokens(row: Row, ids_column: str, labels_column: str) -> Tokens:
    """Reads a tokenised row. It applies the row's loss masks, and removes its padding."""
    ids = _as_integers(row, ids_column)
    per_token = {}
    for name in (labels_column, "attention_mask", *_MASKS):
        if row.get(name) not in (None, ""):
            per_token[name] = _as_integers(row, name)
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} entries and {ids_column} has {len(ids)}. Give one for each token")

    labels = per_token.get(labels_column)
    for name in per_token.keys() & _MASKS:
        if labels is None:
            labels = ids
        labels = np.where(per_token[name] != 0, labels, IGNORED)

    if "attention_mask" in per_token:
        is_real = per_token["attention_mask"] != 0
        ids = ids[is_real]
        if labels is not None:
            labels = labels[is_real]
    return Tokens(ids, labels)


def _as_integers(row: Row, column: str) -> Ints:
    value = structured(row[column], column)
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal length
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")
    return array.astype(np.int64)
