"""Puts a prompt or a chat together from the columns that hold its pieces, as text, as messages or as their JSON."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from isotrain.common.errors import Misread, RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import Chunk, Container, Row
from isotrain.data.files.manifest import PEEKED_ROWS, read_chunk
from isotrain.data.options.message_dialects import ROLES, first_filled, to_message, to_messages, to_tools
from isotrain.data.rows.formats import (
    CHATS,
    GEMINI_SYSTEMS,
    IS_A_PAIR,
    TEXTS,
    Document,
    Format,
    Watched,
    as_list,
    as_text,
    is_blank,
    is_prose,
    maybe_structured,
    peek,
    structured,
)
from isotrain.data.rows.messages import Chat, Message

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents", "history")
BEFORE_AN_INPUT = ("instruction", "question")  # an `input` or a `context` always follows these
_MAY_HOLD_THEIR_INPUT = ("prompt", "query", "problem")  # and follows these unless it is a part of them
_NUMBERS = re.compile(r"\[?\s*\d[\d\s,]*\]?")


def parse_dialect(row: Row, columns: Format, config: DataConfig) -> Document | Chat:
    """Reads a row for pretraining or SFT, given the columns of its format."""
    if len(columns) == 2:
        return _parse_exchange(row, columns, config.data_type)
    column = columns[0]
    if column == "content" and not config.text_keys and _is_message(row):
        raise RowError(
            "the row is one message of a chat. Put a chat's messages in one list, "
            "or set data.data_type to plaintext to learn each as a document"
        )

    if columns in TEXTS and isinstance(row[column], str):  # a document may well be about messages
        is_chat = _mostly(row, column, _begins_like_messages)
    else:
        is_chat = columns in CHATS or holds_messages(row, column) or (column == "history" and not config.text_keys)
    if is_chat or config.data_type != "auto":
        return _parse_chat(row, column, config.data_type)
    if config.text_keys and _mostly(row, column, _is_numbers):
        raise Misread(
            f"{column} holds only numbers. If they are token ids, give a list of them in each row and set "
            "data.data_type to tokenized. If they are text, set it to plaintext"
        )
    return Document(as_text(row, column))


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
    if _repeats(messages, asked):
        return to_chat(messages, row)
    system = []
    if len(messages) > 1 and messages[0]["role"] == "system" and asked[0]["role"] != "system":
        system = [messages.pop(0)]
    earlier = system + lead_in(asked, messages)
    return to_chat(earlier + messages, row, len(earlier), asked)


def _parse_exchange(row: Row, columns: Format, data_type: str) -> Document | Chat:
    """Reads a row that has its prompt in one column and its answer in another."""
    prompt_column, answer_column = columns
    is_joined = data_type == "prompt_completion" or (data_type == "auto" and columns == ("prompt", "completion"))
    has_messages = holds_messages(row, prompt_column) or holds_messages(row, answer_column)
    if is_joined and not has_messages:
        return Document(as_text(row, answer_column), plain_prompt(row, prompt_column, data_type, columns))

    prompt = prompt_messages(row, prompt_column, columns)
    answer = as_messages(row, answer_column, "assistant")
    earlier = lead_in(prompt, answer)
    messages = earlier + answer

    if not has_messages:
        prompt_length = 0  # so the answers in Alpaca's history are learned too
    elif len(messages) > len(prompt) and comparable(messages[: len(prompt)]) == comparable(prompt):
        prompt_length = len(prompt)
    else:
        prompt_length = len(earlier)
    return to_chat(messages, row, prompt_length, prompt)


def as_messages(row: Row, column: str, role: str) -> list[Message]:
    """Returns a column as messages. If it holds text, that is one message from `role`."""
    if holds_messages(row, column):
        return to_messages(row[column], column)
    return [{"role": role, "content": as_text(row, column)}]


def plain_prompt(row: Row, column: str, data_type: str, taken: Collection[str] = ()) -> str:
    """Returns a prompt that goes through no template. `taken` are columns that serve something else."""
    text = as_text(row, column)
    if column in BEFORE_AN_INPUT:
        text = _prompt_with_input(row, column, taken)
    elif column in _MAY_HOLD_THEIR_INPUT:  # such text leads into its completion, which a context would interrupt
        text = _prompt_with_input(row, column, [*taken, "context"])
    for name in ("system", "system_prompt"):
        if data_type == "auto" and isinstance(row.get(name), str) and row[name].strip() not in text:
            raise RowError(
                f"{column} is plain text, which has no place for the row's {name}. Set data.data_type to "
                "conversation to use it, or to prompt_completion to leave it out"
            )
    return text


def prompt_messages(row: Row, column: str, taken: Collection[str] = ()) -> list[Message]:
    """Returns a prompt as messages, after the earlier exchanges in `history`. For `taken`, see `plain_prompt`."""
    if column == "history" or holds_messages(row, column):
        messages = to_messages(row[column], column)
    else:
        messages = [{"role": "user", "content": _prompt_with_input(row, column, taken)}]
    if column != "history" and (history := structured(first_filled(row, "history"), "history")):
        return to_messages(history, "history") + messages
    return messages


def _prompt_with_input(row: Row, column: str, taken: Collection[str]) -> str:
    """Returns a prompt with the part that Alpaca and its relatives keep in another column."""
    prompt = as_text(row, column)
    parts = [prompt]
    for name in ("input", "context"):
        value = peek(row, name)
        if name == column or name in taken or (is_blank(value) and not isinstance(value, str)):
            continue
        if column in BEFORE_AN_INPUT:
            parts.append(as_text(row, name))
        elif type(value) in (str, int, float) and (name == "context" or column in _MAY_HOLD_THEIR_INPUT):
            text = as_text(row, name)
            if text.strip() not in prompt:
                parts.append(text)
    return "\n\n".join(filter(None, parts))


def lead_in(asked: list[Message], answer: list[Message]) -> list[Message]:
    """Returns the messages of the prompt `asked` that must go before `answer`, so that none is there twice.

    An answer's messages may repeat all of the prompt, its end, or none of it.
    """
    if not asked:
        return asked
    said, answer = comparable(asked), comparable(answer)
    first = answer[0]
    if first["role"] in ("assistant", "tool"):  # the answer is only the reply
        return asked[:-1] if said[-1] == first else asked
    for start in range(len(asked)):  # the answer begins with the prompt from `start` on
        if said[start:] == answer[: len(asked) - start]:
            return asked[:start]
    if asked[-1]["role"] == "assistant" and first not in said:  # the answer goes on with a new question
        return asked
    # The answer has its own version of the prompt, and can only lack the system message.
    return asked[:1] if asked[0]["role"] == "system" and first["role"] != "system" else []


def comparable(messages: list[Message]) -> list[Message]:
    """Returns the messages in a form to compare. A repeat of one may have marks and keys that the original lacks."""
    return [{name: message.get(name) for name in ("role", "content", "thinking", "tool_calls")} for message in messages]


def to_chat(messages: list[Message], row: Row, prompt_length: int = 0, asked: Sequence[Message] = ()) -> Chat:
    """Makes a chat of messages, with what their row holds in other columns: a system prompt, tools and variables.

    `asked` is the row's prompt. If the messages have another in its place, that is counted.
    """
    events = [] if _repeats(messages, asked) else ["other_prompt"]
    system = _system_message(row)
    if system and messages[0]["role"] != "system":
        messages = [system, *messages]
        prompt_length += 1
    elif system and not _repeats(messages, [system]):
        events.append("other_system")

    tools = first_filled(row, "tools", "functions") or first_filled(_request(row), "tools", "functions")
    template_kwargs = structured(first_filled(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {brief(template_kwargs)}")
    return Chat(messages, to_tools(tools), prompt_length, template_kwargs, events)


def _repeats(messages: list[Message], asked: Sequence[Message]) -> bool:
    """Says whether `messages` have the text of each message of a prompt. The assistant's don't count in either."""
    contents = {message["content"] for message in messages if message["role"] != "assistant"}
    for message in asked:
        if message["role"] == "assistant" or message["content"] in contents:
            continue
        if not any(message["content"].strip() in content for content in contents):
            return False
    return True


def _system_message(row: Row) -> Message | None:
    system = row.get("system") or row.get("system_prompt")
    if not system:
        system = maybe_structured(first_filled(row, *GEMINI_SYSTEMS))
        if isinstance(system, dict) and "parts" in system:
            system = system["parts"]
    if not system and "instructions" in row and any(_is_conversation(peek(row, name)) for name in ("input", "output")):
        system = row["instructions"]  # as in OpenAI's Responses API
    if not system or (is_blank(system) and not isinstance(system, str)):
        return None
    return to_message({"role": "system", "content": [system] if isinstance(system, dict) else system})


def _request(row: Row) -> Row:
    """Returns the object in which OpenAI's pairs keep their messages and tools, or an empty one."""
    request = maybe_structured(peek(row, "input"))
    return request if isinstance(request, dict) and "messages" in request else {}


def holds_messages(row: Row, column: str) -> bool:
    """Says whether a column holds messages. Its name can tell that of JSON text whose content doesn't."""
    value = row[column]
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if is_prose(value):
        return False
    if (column in CHAT_COLUMNS and isinstance(maybe_structured(value), list)) or (column == "input" and _request(row)):
        return True
    return _mostly(row, column, _is_conversation)


def _is_conversation(value: Any) -> bool:
    if isinstance(value, dict) or _begins_like_messages(value):
        return True
    items = [item for item in as_list(maybe_structured(value)) if isinstance(item, dict)]
    return any(_is_message(item) or (item.get("type") == "function_call" and "call_id" in item) for item in items)


def _begins_like_messages(value: Any) -> bool:
    """Python's spelling of a list of messages counts too, so that it is refused and not learned."""
    if not isinstance(value, str) or not value.startswith("["):
        return isinstance(value, list)
    beginning = "".join(value[:40].replace("'", '"').split())
    return beginning.startswith(('[{"role":', '[{"from":', '[{"content":'))


def _is_message(fields: Row) -> bool:
    """Says whether an object has a known role, and something to say."""
    speaker = str(peek(fields, "role") or peek(fields, "from")).lower()
    return speaker in ROLES and not fields.keys().isdisjoint(("content", "value", "parts", "tool_calls"))


def _is_numbers(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(_NUMBERS.fullmatch(value)))


def _mostly(row: Row, column: str, test: Callable[[Any], bool]) -> bool:
    """Says whether a row's value passes a test, and at least half of those in its file's first rows do too.

    So a column is read in one way, even if one text in it happens to look like something else.
    """
    container = row.container if isinstance(row, Watched) else None
    return test(row[column]) and (container is None or _passes_in_first_rows(container, column, test))


@functools.lru_cache(maxsize=4096)
def _passes_in_first_rows(container: Container, column: str, test: Callable[[Any], bool]) -> bool:
    votes = 0
    for record in itertools.islice(read_chunk(Chunk(container, 0, container.file.size)), PEEKED_ROWS):
        with suppress(RowError):
            value = record.decode().get(column)
            if not is_blank(value):
                votes += 1 if test(value) else -1
    return votes >= 0
