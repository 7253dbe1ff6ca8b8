"""Knows the row formats for pretraining and SFT: which columns make an example, and of what kind.

Three plain forms are read here: a text, a prompt with its completion, and a list of messages. A row with anything
more to it goes to `options/column_dialects.py`, or if it holds token ids, to `options/tokenized.py`.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from isotrain.common.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Container, Row, check_value, parse_json
from isotrain.data.rows.messages import Chat, plain_messages

Format = tuple[str, ...]  # the names of its columns

CHATS: list[Format] = [("messages",), ("conversations",), ("conversation",)]
TEXTS: list[Format] = [("text",), ("content",)]
_EXCHANGES: list[Format] = [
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
_LAST_RESORTS: list[Format] = [("contents",), ("history",)]  # chats, but beside another format they are something else
# These are the formats of each `data.data_type`. A row is read in the first one whose columns it has.
_FORMATS: dict[str, list[Format]] = {
    "auto": [("input_ids",), *CHATS, *_EXCHANGES, *TEXTS],
    "plaintext": TEXTS,
    "conversation": [*CHATS, *_EXCHANGES],
    "prompt_completion": _EXCHANGES,
    "tokenized": [("input_ids",)],
}
IS_A_PAIR = "this is preference data, with no one answer to learn. Use train_dpo.py, or name columns in data.text_keys"

# These columns are read beside those of a format. For the side columns, see `Encoder.side_columns`.
CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions")
GEMINI_SYSTEMS = ("systemInstruction", "system_instruction", "systeminstruction")  # a CSV header loses its case
CHAT_SIDE_COLUMNS = (*GEMINI_SYSTEMS, "instructions", "chat_template_kwargs")
_EXTRAS = (
    *CHAT_EXTRAS,
    *("input", "context", "history", "completion", "chosen", "rejected"),
    *("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask"),
)
_NOT_PLAIN = {*_EXTRAS, *CHAT_SIDE_COLUMNS, "prompt", "completions", "role", "from"}

# In these columns a row says whether to learn it, or holds more than text. `options/marks.py` reads them.
VERDICTS = ("label", "kto_tag")  # KTO's files mark a bad answer as false
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_weights", "loss_scale")
MEDIA = ("image", "images", "video", "videos", "audio", "audios", "rejected_images", "pixel_values")
LIKE_MEDIA = re.compile("image|img|video|audio", re.IGNORECASE)
LIKE_A_MASK = re.compile(r"(?<!attention_)(?<!special_tokens_)mask|^(label_ids|target_ids|shift_labels)$")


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
    starts: list[int] = field(default_factory=list)  # of each document but the first, if the row was packed

    @property
    def targets(self) -> Ints:
        return self.ids if self.labels is None else self.labels[self.labels != IGNORED]

    def documents(self) -> list[Sample]:
        """Returns a sample of each document, so that none attends to another."""
        labels = self.ids if self.labels is None else self.labels
        bounds = itertools.pairwise([0, *self.starts, len(self.ids)])
        return [Sample(self.ids[start:stop], labels[start:stop]) for start, stop in bounds]


class Watched(Row):
    """This row remembers which of its columns were looked up, so that no list of the names in use has to be kept."""

    def __init__(self, row: Row, container: Container | None = None) -> None:
        super().__init__(row)
        self.container = container  # of the file that the row is from
        self.unread_columns = container.unread_columns if container else ()
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return dict.get(self, name, default)

    def unused(self) -> list[str]:
        """Returns the names of the columns that hold something, and weren't looked up."""
        return [name for name, value in self.items() if name not in self.used and not is_blank(value)]

    def has_marks(self) -> bool:
        return any(map(_may_be_a_mark, [*self, *self.unread_columns]))


def parse_row(row: Row, config: DataConfig, vocab_size: int) -> Document | Chat | Tokens:
    """Reads a row in the first format that it matches."""
    columns = format_of(row, lambda names: _matching_formats(names, config))
    if config.data_type == "plaintext":
        return Document("\n\n".join(as_text(row, column) for column in columns))

    value = row[columns[0]]
    holds_ids = columns[0] == "input_ids" or (isinstance(value, list) and value and isinstance(value[0], int | float))
    if config.data_type == "tokenized" or (config.data_type == "auto" and holds_ids):
        return _token_parser()(row, columns, vocab_size)

    if not config.text_keys and _NOT_PLAIN.intersection(row).issubset(columns):
        if columns in CHATS and (messages := plain_messages(value)):
            return Chat(messages)
        if columns in TEXTS and is_prose(value):
            return Document(value)
        is_joined = columns == ("prompt", "completion") and config.data_type != "conversation"
        if is_joined and is_prose(value) and is_prose(row["completion"]):
            return Document(row["completion"], value)
    return _dialect_parser()(row, columns, config)


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the columns of a file that hold what `parse_row` reads."""
    needed = set(_EXTRAS).union(*_matching_formats(names, config))
    return [name for name in names if name in needed]


def side_columns(names: Sequence[str], config: DataConfig) -> Collection[str]:
    """Returns the names of the further columns that matter to a file with these. See `Encoder.side_columns`."""
    if config.data_type == "plaintext":
        return ()
    formats = [columns for columns in _matching_formats(names, config) if columns not in TEXTS]
    if not formats:
        return ("role",)
    side = [*CHAT_SIDE_COLUMNS, *ROW_WEIGHTS, *VERDICTS, *MEDIA, "position_ids", "seq_lengths"]
    side += filter(LIKE_A_MASK.search, names)
    # These two can be large, so they are read only beside the formats that have a use for them.
    if any(len(columns) == 1 and columns != ("input_ids",) for columns in formats):
        side.append("prompt")
    if ("contents",) in formats:
        side.append("completions")
    return side


def _matching_formats(names: Collection[str], config: DataConfig) -> list[Format]:
    """Returns the formats that a recipe allows, and whose columns are all among `names`."""
    if config.text_keys:
        return match_format(names, [tuple(config.text_keys)])
    formats = _FORMATS[config.data_type]
    if matches := formats_among(names, formats):
        return matches
    if config.data_type == "auto" and {"chosen", "preferred_output", "chosen_messages", "chosen_response"} & {*names}:
        raise RowError(IS_A_PAIR)
    has_half_an_exchange = any(name in columns for columns in _EXCHANGES for name in names)
    if config.data_type in ("auto", "conversation") and not has_half_an_exchange:
        formats = formats + _LAST_RESORTS
    return match_format(names, formats)


def formats_among(names: Collection[str], formats: Sequence[Format]) -> list[Format]:
    """Returns the formats whose columns are all among `names`."""
    return list(filter(set(names).issuperset, formats))


def match_format(names: Collection[str], formats: Sequence[Format]) -> list[Format]:
    """Returns `formats_among` the names, and raises RowError if there is none."""
    if matches := formats_among(names, formats):
        return matches
    found = ", ".join(map(str, names))[:300] or "none"
    known = ", ".join(map("+".join, formats))
    raise RowError(
        f"the columns found ({found}) make no known format ({known}). Name the columns to read in data.text_keys"
    )


def format_of(row: Row, matching: Callable[[Collection[str]], list[Format]]) -> Format:
    """Returns the first format that `matching` finds among those of a row's columns that aren't null."""
    filled = [name for name, value in row.items() if value is not None]
    try:
        return matching(filled)[0]
    except RowError:
        for name in matching(list(row))[0]:
            if name not in filled:
                raise RowError(f"the row's {name} is null") from None
        raise


def as_text(row: Row, column: str) -> str:
    """Returns a column that holds text or a number, as text."""
    value = row[column]
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not isinstance(value, str) and not is_number:
        raise RowError(f"{column} must be text, not {brief(value)}")
    return str(value)


def is_prose(value: Any) -> bool:
    """Says whether a value is text that can't be the JSON of a list or an object."""
    return isinstance(value, str) and not value.lstrip().startswith(("[", "{"))


def is_blank(value: Any) -> bool:
    """Says whether a value stands for nothing. An empty cell is text in CSV, and NaN in what pandas writes."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {} or (isinstance(value, float) and math.isnan(value))


def structured(value: Any, what: str) -> Any:
    """Parses a value if it is text, since CSV files and some data sets store lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = parse_json(value)
    except RowError as error:
        raise RowError(f"{what} is text, and {error}") from None
    check_value(parsed)
    return parsed


def maybe_structured(value: Any) -> Any:
    """Parses a value if it is the JSON text of a list or an object, and otherwise returns it as it is."""
    if isinstance(value, str) and not is_prose(value):
        with suppress(RowError):
            return structured(value, "a value")
    return value


def peek(row: Row, name: str) -> Any:
    """Returns a column that may yet turn out to be of no use. `Watched` doesn't count that as a look-up."""
    return dict.get(row, name)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@functools.lru_cache(maxsize=4096)
def _may_be_a_mark(name: str) -> bool:
    return name in (*VERDICTS, *ROW_WEIGHTS, *MEDIA) or bool(LIKE_A_MASK.search(name) or LIKE_MEDIA.search(name))


@functools.cache
def _dialect_parser() -> Callable[[Row, Format, DataConfig], Document | Chat]:
    from isotrain.data.options.column_dialects import parse_dialect

    return parse_dialect


@functools.cache
def _token_parser() -> Callable[[Row, Format, int], Tokens]:
    from isotrain.data.options.tokenized import parse_tokens

    return parse_tokens
