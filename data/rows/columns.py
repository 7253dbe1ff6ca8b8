"""Puts a prompt or a chat together from the columns that hold its pieces. Every task's rows are read with these."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from isotrain.common.errors import RowError, brief
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import ROLES, Chat, Message, to_message, to_messages
from isotrain.data.rows.spellings import to_tools
from isotrain.data.rows.values import (
    as_list,
    first_filled,
    is_blank,
    may_be_json,
    maybe_structured,
    mostly,
    peek,
    structured,
)

CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions")
_GEMINI_SYSTEMS = ("systemInstruction", "system_instruction", "systeminstruction")  # a CSV header loses its case
CHAT_SIDE_COLUMNS = (*_GEMINI_SYSTEMS, "instructions", "chat_template_kwargs")  # see `Encoder.side_columns`

CHATS = ("messages", "conversations", "conversation", "contents", "history")  # the usual names of a list of messages

BEFORE_AN_INPUT = ("instruction", "question")  # an `input` or a `context` always follows these
_MAY_HOLD_THEIR_INPUT = ("prompt", "query", "problem")  # and follows these unless it is a part of them


def formats_among(names: Collection[str], formats: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Returns the formats whose columns are all among `names`."""
    return list(filter(set(names).issuperset, formats))


def match_format(names: Collection[str], formats: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Returns `formats_among` the names, and raises RowError if there is none."""
    matches = formats_among(names, formats)
    if not matches:
        raise unknown_format(names, formats)
    return matches


def unknown_format(names: Collection[str], formats: Sequence[tuple[str, ...]]) -> RowError:
    found = ", ".join(map(str, names))[:300] or "none"
    known = ", ".join(map("+".join, formats))
    return RowError(
        f"the columns found ({found}) make no known format ({known}). Name the columns to read in data.text_keys"
    )


def format_of(row: Row, matching: Callable[[Collection[str]], list[tuple[str, ...]]]) -> tuple[str, ...]:
    """Returns the first format that `matching` finds among those of a row's columns that aren't null."""
    filled = [name for name, value in row.items() if value is not None]
    try:
        return matching(filled)[0]
    except RowError:
        for name in matching(list(row))[0]:
            if name not in filled:
                raise RowError(f"the row's {name} is null. Fill it in, or remove the row") from None
        raise


def begins_like_messages(text: str) -> bool:
    """Says whether text begins as a list of messages usually does.

    Python's spelling of that counts too, so that it is refused and not learned.
    """
    if not text.startswith("["):
        return False
    beginning = text[:40].replace("'", '"')
    without_spaces = "".join(beginning.split())
    return without_spaces.startswith(('[{"role":', '[{"from":', '[{"content":'))


def is_conversation(value: Any) -> bool:
    """Says whether a value holds messages. A CSV file holds them as JSON text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if begins_like_messages(value):
        return True
    items = [item for item in as_list(maybe_structured(value)) if isinstance(item, dict)]
    return any(is_message(item) or (item.get("type") == "function_call" and "call_id" in item) for item in items)


def holds_messages(row: Row, column: str) -> bool:
    """Says whether a column holds messages. Its name can tell that of JSON text whose content doesn't."""
    value = row[column]
    if isinstance(value, str) and not may_be_json(value):  # the usual case, which is worth making quick
        return False
    if column in CHATS and isinstance(maybe_structured(value), list):
        return True
    if column == "input" and _request(row):
        return True
    return mostly(row, column, is_conversation) if isinstance(value, str) else is_conversation(value)


def is_message(fields: Row) -> bool:
    """Says whether an object has a known role, and something to say."""
    speaker = str(peek(fields, "role") or peek(fields, "from")).lower()
    return speaker in ROLES and not fields.keys().isdisjoint(("content", "value", "parts", "tool_calls"))


def as_text(row: Row, column: str) -> str:
    """Returns a column that holds text or a number, as text."""
    value = row[column]
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not isinstance(value, str) and not is_number:
        raise RowError(f"{column} must be text, not {brief(value)}")
    return str(value)


def as_messages(row: Row, column: str, role: str) -> list[Message]:
    """Returns a column as messages. If it holds text, that is one message from `role`."""
    if holds_messages(row, column):
        return to_messages(row[column], column)
    return to_messages(as_text(row, column), column, role)


def plain_prompt(row: Row, column: str, kind: str, taken: Collection[str] = ()) -> str:
    """Returns a prompt that goes through no template. `kind` is the recipe's `data.data_type`.

    `taken` are columns that serve something else, and so aren't joined to the prompt.
    """
    text = as_text(row, column)
    if column in BEFORE_AN_INPUT:
        text = _prompt_with_input(row, column, taken)
    elif column in _MAY_HOLD_THEIR_INPUT:  # such text leads into its completion, which a context would interrupt
        text = _prompt_with_input(row, column, [*taken, "context"])
    if kind == "auto":
        for name in ("system", "system_prompt"):
            if isinstance(row.get(name), str) and row[name].strip() not in text:
                raise RowError(
                    f"{column} is plain text, which has no place for the row's {name}. Set data.data_type to "
                    "conversation to use it, or to prompt_completion to leave it out"
                )
    return text


def prompt_messages(row: Row, column: str, taken: Collection[str] = ()) -> list[Message]:
    """Returns a prompt as messages, after the earlier exchanges in `history`. For `taken`, see `plain_prompt`."""
    if column == "history":
        return to_messages(row[column], column)
    if holds_messages(row, column):
        messages = to_messages(row[column], column)
    else:
        messages = to_messages(_prompt_with_input(row, column, taken), column, "user")
    history = structured(first_filled(row, "history"), "history")
    if not history:
        return messages
    return to_messages(history, "history") + messages


def lead_in(asked: list[Message], answer: list[Message]) -> list[Message]:
    """Returns the messages of the prompt `asked` that must go before `answer`, so that none is there twice.

    An answer's messages may repeat all of the prompt, its end, or none of it.
    """
    if not asked:
        return asked
    said = without_weights(asked)
    answer = without_weights(answer)
    first = answer[0]
    if first["role"] in ("assistant", "tool"):  # the answer is only the reply
        if said[-1] == first:
            return asked[:-1]
        return asked
    for start in range(len(asked)):  # the answer begins with the prompt from `start` on
        if said[start:] == answer[: len(asked) - start]:
            return asked[:start]
    if asked[-1]["role"] == "assistant" and first not in said:  # the answer goes on with a new question
        return asked
    # The answer has its own version of the prompt, and can only lack the system message.
    if asked[0]["role"] == "system" and first["role"] != "system":
        return asked[:1]
    return []


def without_weights(messages: list[Message]) -> list[Message]:
    """Returns the messages in a form to compare. A repeat of one may have marks and keys that the original lacks."""
    return [{name: message.get(name) for name in ("role", "content", "thinking", "tool_calls")} for message in messages]


def to_chat(messages: list[Message], row: Row, prompt_length: int = 0, asked: Sequence[Message] = ()) -> Chat:
    """Makes a chat of messages, with what their row holds in other columns: a system prompt, tools and variables.

    `asked` is the row's prompt. If the messages have another in its place, that is counted.
    """
    events = []
    if not repeats(messages, asked):
        events.append("other_prompt")
    system = _system_message(row)
    if system and messages[0]["role"] != "system":
        messages = [system, *messages]
        prompt_length += 1
    elif system and not repeats(messages, [system]):
        events.append("other_system")

    tools = first_filled(row, "tools", "functions") or first_filled(_request(row), "tools", "functions")
    template_kwargs = structured(first_filled(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {brief(template_kwargs)}")
    return Chat(messages, to_tools(tools), prompt_length, template_kwargs, events)


def repeats(messages: list[Message], asked: Sequence[Message]) -> bool:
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
        system = maybe_structured(first_filled(row, *_GEMINI_SYSTEMS))
        if isinstance(system, dict) and "parts" in system:
            system = system["parts"]
    if not system and "instructions" in row and _is_a_response(row):
        system = row["instructions"]
    if not system or (is_blank(system) and not isinstance(system, str)):
        return None
    if isinstance(system, dict):
        system = [system]
    return to_message({"role": "system", "content": system})


def _is_a_response(row: Row) -> bool:
    """Says whether a row has the form of OpenAI's Responses API, where `instructions` is the system prompt."""
    return is_conversation(peek(row, "input")) or is_conversation(peek(row, "output"))


def _request(row: Row) -> Row:
    """Returns the object in which OpenAI's pairs keep their messages and tools, or an empty one."""
    request = maybe_structured(peek(row, "input"))
    if isinstance(request, dict) and "messages" in request:
        return request
    return {}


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
