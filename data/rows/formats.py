"""Knows the row formats for pretraining and SFT: which columns make a sample, and of what kind."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from isotrain.configs.errors import RowError
from isotrain.configs.schema import DataConfig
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
from isotrain.data.rows.marks import MEDIA, ROW_WEIGHTS, VERDICTS
from isotrain.data.rows.messages import Chat, to_messages
from isotrain.data.rows.tokenized import MASKS, PACKING, Tokens, parse_tokens
from isotrain.data.rows.values import is_blank, peek

IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"
# These columns are read beside those of a format. The last two only serve to recognise preference data.
_EXTRAS = (
    *CHAT_EXTRAS,
    *MASKS,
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
        return (*ROW_WEIGHTS, "role")
    side = [*CHAT_SIDE_COLUMNS, *ROW_WEIGHTS, *VERDICTS, *MEDIA, *PACKING]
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
    holds_ids = column == "input_ids" or (isinstance(value, list) and value and isinstance(value[0], int))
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
        is_chat = begins_like_messages(value)
    else:
        is_chat = columns in _CHATS or holds_messages(row, column) or (column == "history" and not config.text_keys)
    if data_type == "auto" and not is_chat:
        return Document(as_text(row, column))
    return _parse_chat(row, column, data_type)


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
