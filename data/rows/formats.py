"""Defines what a row can hold, which is a document, a chat or tokens, and knows which columns make each.

Tokens, plain text and plain lists of messages are read here. A row with more to it goes to `options/dialects.py`.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isotrain.common.errors import Misread, RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Container, Row, check_value, parse_json

Format = tuple[str, ...]  # the names of its columns
# A message has a role and content, which are always text. Where they apply, it also has reasoning_content, tool_calls,
# tool_call_id and weight. Other keys stay as they were given, since a template may read them.
Message = dict[str, Any]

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
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_EXTRAS = {*CHAT_EXTRAS, *_MASKS, "labels", "attention_mask"}
_EXTRAS |= {"input", "context", "history", "completion", "chosen", "rejected"}
_NOT_PLAIN = {*_EXTRAS, *CHAT_SIDE_COLUMNS, "prompt", "completions", "role", "from"}
_KNOWN_KEYS = {"role", "given_role", "content", "reasoning_content", "thinking", "tool_calls", "tool_call_id"}
_KNOWN_KEYS |= {"weight", "name", "id", "type", "status"}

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
class Chat:
    """A chat is a conversation, with the tools that the assistant may call in it."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0  # this many first messages are context only, whoever wrote them
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own variables for the chat template
    events: list[str] = field(default_factory=list)  # those of `encoder.EVENTS` that happened in reading its row

    def is_learned(self, number: int) -> bool:
        """Says whether the message of that number is the assistant's, comes after the prompt, and has a weight."""
        message = self.messages[number]
        return message["role"] == "assistant" and number >= self.prompt_length and bool(message.get("weight", 1))


@dataclass
class Tokens:
    """These are the tokens of a row that was tokenised beforehand."""

    ids: Ints
    labels: Ints
    starts: list[int]  # of each document but the first, if the row was packed

    def documents(self) -> list[Sample]:
        """Returns a sample of each document, so that none attends to another."""
        bounds = itertools.pairwise([0, *self.starts, len(self.ids)])
        return [Sample(self.ids[start:stop], self.labels[start:stop]) for start, stop in bounds]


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
        return _parse_tokens(row, columns, vocab_size)

    if not config.text_keys and _NOT_PLAIN.intersection(row).issubset(columns):
        if columns in CHATS and (messages := plain_messages(value)):
            return Chat(messages)
        if columns in TEXTS and is_prose(value):
            return Document(value)
        is_joined = columns == ("prompt", "completion") and config.data_type != "conversation"
        if is_joined and is_prose(value) and is_prose(row["completion"]):
            return Document(row["completion"], value)
    from isotrain.data.options.dialects import parse_dialect

    return parse_dialect(row, columns, config)


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the columns of a file that hold what `parse_row` reads."""
    needed = _EXTRAS.union(*_matching_formats(names, config))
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
    if config.data_type in ("auto", "conversation") and set(names).isdisjoint(itertools.chain(*_EXCHANGES)):
        formats = [*formats, ("contents",), ("history",)]  # beside half of another format, these are no chats
    return match_format(names, formats)


def formats_among(names: Collection[str], formats: Sequence[Format]) -> list[Format]:
    """Returns the formats whose columns are all among `names`."""
    return list(filter(set(names).issuperset, formats))


def match_format(names: Collection[str], formats: Sequence[Format]) -> list[Format]:
    """Returns `formats_among` the names, and raises RowError if there is none."""
    if matches := formats_among(names, formats):
        return matches
    found = ", ".join(map(str, names))[:300] or "none"
    raise RowError(
        f"the columns found ({found}) make no known format ({', '.join(map('+'.join, formats))}). "
        "Name the columns to read in data.text_keys, or set data.transform"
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


def plain_messages(value: Any) -> list[Message]:
    """Returns a list of messages if each has only a usual role and text. For anything else, the list is empty."""
    if not isinstance(value, list):
        return []
    for item in value:
        is_plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
        if not is_plain or item.get("role") not in ("system", "user", "assistant"):
            return []
    return [{"role": item["role"], "content": item["content"]} for item in value]


def other_keys(message: Message) -> list[str]:
    """Returns the keys that may hold something to say, and that only a template could give a meaning."""
    return [name for name, value in message.items() if value and name not in _KNOWN_KEYS]


def _parse_tokens(row: Row, columns: Format, vocab_size: int) -> Tokens:
    """Applies a row's loss masks, removes its padding, and finds its documents. `columns` hold the ids and labels."""
    ids_column, labels_column = (*columns, "labels")[:2]
    ids = _as_integers(row, ids_column)
    weights = [name for name in ROW_WEIGHTS if isinstance(maybe_structured(peek(row, name)), list)]  # of each token
    for name in weights:
        if not all(weight in (0, 1) for weight in structured(row[name], name)):
            raise RowError(f"{name} must hold only 0 and 1, since a token is learned in full or not at all")
    masks = (*_MASKS, "label_mask", *weights)
    names = (labels_column, "attention_mask", "position_ids", *masks)
    given = {name: _as_integers(row, name) for name in names if row.get(name) not in (None, "")}
    for name, values in given.items():
        if len(values) != len(ids):
            raise RowError(f"{name} has {len(values)} entries and {ids_column} has {len(ids)}. Give one for each token")

    labels = given.get(labels_column, ids)
    targets = np.flatnonzero(labels[:-1] != IGNORED)
    if (labels[targets] != ids[targets]).any() and (labels[targets] == ids[targets + 1]).all():
        raise Misread(f"{labels_column} is {ids_column} shifted by one, which isotrain does itself. Give it unshifted")
    for name in given.keys() & masks:
        labels = np.where(given[name], labels, IGNORED)

    starts: set[int] = set()
    is_real = given["attention_mask"] != 0 if "attention_mask" in given else slice(None)
    ids, labels = ids[is_real], labels[is_real]
    if "attention_mask" in given:  # axolotl numbers the documents there
        starts.update(np.flatnonzero(np.diff(given["attention_mask"][is_real])) + 1)
    if "position_ids" in given:
        steps = np.diff(given["position_ids"][is_real])
        if (steps > 1).any():
            raise RowError("position_ids skips positions, which isotrain can't. Count them up by one in each document")
        starts.update(np.flatnonzero(steps < 1) + 1)
    if not is_blank(row.get("seq_lengths")):
        lengths = _as_integers(row, "seq_lengths")
        if lengths.sum() != len(ids) or (lengths < 0).any():
            raise RowError(f"seq_lengths must add up to the row's {len(ids)} tokens, not be {brief(lengths.tolist())}")
        starts.update(np.cumsum(lengths))

    for values in (ids, labels[labels != IGNORED]):
        if len(outside := values[(values < 0) | (values >= vocab_size)]):
            raise RowError(f"the token id {outside[0]} is outside the model's vocabulary of {vocab_size}")
    return Tokens(ids, labels, sorted(int(start) for start in starts if 0 < start < len(ids)))


def _as_integers(row: Row, column: str) -> Ints:
    value = structured(row[column], column)
    with suppress(ValueError):  # nested lists of unequal length
        array = np.asarray(value)
        is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and np.array_equal(array, np.rint(array)))
        if array.ndim == 1 and is_whole:
            return array.astype(np.int64)
    raise RowError(f"{column} must be a list of whole numbers, not {brief(value)}")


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
    try:
        parsed = parse_json(value) if value.strip() else None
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
