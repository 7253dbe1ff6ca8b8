"""Puts a prompt or a chat together from the columns that hold its pieces, and normalises its messages and tools.

A column holds text, messages or their JSON. Each item of a list is first spelled out as messages with a role. Each of
those is then read, and at last the messages that make one turn are joined.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from isotrain.common.errors import Misread, RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import Chunk, Container, Row
from isotrain.data.files.manifest import PEEKED_ROWS, read_chunk
from isotrain.data.options import marks
from isotrain.data.rows import formats
from isotrain.data.rows.formats import Chat, Document, Message, as_list, as_text, is_blank, peek, structured

Fields = dict[str, Any]  # a message, a tool or a part of one, as the file has it

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents", "history")
BEFORE_AN_INPUT = ("instruction", "question")  # an `input` or a `context` always follows these
_MAY_HOLD_THEIR_INPUT = ("prompt", "query", "problem")  # and follows these unless it is a part of them
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    "environment": "tool",
}
# An exchange is one object with a question and its answer. These are the names that it may have for the two.
_EXCHANGES = [("human", "assistant"), ("user", "assistant"), ("user", "bot"), ("input", "output")]
_EXCHANGES += [("query", "response"), ("prompt", "response"), ("question", "answer")]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REWRITTEN = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", "tool_call_id", "call_id"}
_REWRITTEN |= {*_REASONING_KEYS, *marks.MESSAGE_MARKS}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "input_file", "audio_url", "video_url")
_LIST_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']\s*:""")
_SCHEMAS = ("parameters", "parametersJsonSchema", "parameters_json_schema", "input_schema")


def _unknown_shape(what: str) -> RowError:
    return RowError(f"{what}. Convert such rows to a format of docs/data.md with data.transform")


def parse_dialect(row: Row, columns: formats.Format, config: DataConfig) -> Document | Chat:
    """Reads a row for pretraining or SFT, given the columns of its format."""
    if len(columns) == 2:
        return _parse_exchange(row, columns, config.data_type)
    column = columns[0]
    if column == "content" and not config.text_keys and _is_message(row):
        raise _unknown_shape("the row is one message of a chat, which only data.data_type plaintext reads")
    if columns in formats.TEXTS and isinstance(row[column], str):  # a document may well be about messages
        is_chat = _mostly(row, column, _begins_like_messages)
    else:
        is_chat = columns in formats.CHATS or holds_messages(row, column)
    if is_chat or config.data_type != "auto" or (column == "history" and not config.text_keys):
        return _parse_chat(row, column, config.data_type)
    if config.text_keys and _mostly(row, column, _is_numbers):
        raise Misread(f"{column} holds only numbers. Set data.data_type to tokenized for lists of ids, or to plaintext")
    return Document(as_text(row, column))


def _parse_chat(row: Row, column: str, data_type: str) -> Document | Chat:
    """Reads a row that has its messages in one column."""
    messages = to_messages(row[column], column)
    if messages[-1]["role"] != "assistant":  # the answer may be in another column
        if row.get("completion"):
            return _parse_exchange(row, (column, "completion"), data_type)
        if (peek(row, "chosen") and peek(row, "rejected")) or (column == "contents" and peek(row, "completions")):
            raise RowError(formats.IS_A_PAIR)
    # Many data sets repeat the first question in `prompt`.
    asked = [] if column == "prompt" or is_blank(peek(row, "prompt")) else as_messages(row, "prompt", "user")
    if not asked or _repeats(messages, asked):
        return to_chat(messages, row)
    first = next((message["role"] for message in messages if message["role"] != "system"), None)
    if first != "user" or lead_in(asked, messages):
        raise _unknown_shape(f"the chat begins in prompt and goes on in {column}")
    return to_chat(messages, row, asked=asked)


def _parse_exchange(row: Row, columns: formats.Format, data_type: str) -> Document | Chat:
    """Reads a row that has its prompt in one column and its answer in another."""
    prompt_column, answer_column = columns
    is_joined = data_type == "prompt_completion" or (data_type == "auto" and columns == ("prompt", "completion"))
    has_messages = holds_messages(row, prompt_column) or holds_messages(row, answer_column)
    if is_joined and not has_messages:
        return Document(as_text(row, answer_column), plain_prompt(row, prompt_column, data_type, columns))

    prompt = prompt_messages(row, prompt_column, columns)
    answer = as_messages(row, answer_column, "assistant")
    if not has_messages:
        return to_chat(prompt + answer, row)  # so the answers in Alpaca's history are learned too
    earlier = lead_in(prompt, answer)
    messages = earlier + answer
    has_whole_prompt = len(messages) > len(prompt) and comparable(messages[: len(prompt)]) == comparable(prompt)
    return to_chat(messages, row, len(prompt if has_whole_prompt else earlier), prompt)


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
    if column == "history":
        return to_messages(row[column], column)
    history = structured(_first_filled(row, "history"), "history")
    earlier = to_messages(history, "history") if history else []
    if holds_messages(row, column):
        return earlier + to_messages(row[column], column)
    return [*earlier, {"role": "user", "content": _prompt_with_input(row, column, taken)}]


def _prompt_with_input(row: Row, column: str, taken: Collection[str]) -> str:
    """Returns a prompt with the part that Alpaca and its relatives keep in another column."""
    parts = [as_text(row, column)]
    for name in ("input", "context"):
        value = peek(row, name)
        if name == column or name in taken or (is_blank(value) and not isinstance(value, str)):
            continue
        may_follow = type(value) in (str, int, float) and (name == "context" or column in _MAY_HOLD_THEIR_INPUT)
        if column in BEFORE_AN_INPUT or (may_follow and as_text(row, name).strip() not in parts[0]):
            parts.append(as_text(row, name))
    return _paragraphs(parts)


def lead_in(asked: list[Message], answer: list[Message]) -> list[Message]:
    """Returns the messages of the prompt `asked` that must go before `answer`, which may repeat it or its end."""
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
    events = ["other_prompt"] if asked and not _repeats(messages, asked) else []
    system = _system_messages(row)
    if system and messages[0]["role"] != "system":
        messages, prompt_length = system + messages, prompt_length + 1
    elif system and not _repeats(messages, system):
        events.append("other_system")

    tools = _first_filled(row, "tools", "functions") or _first_filled(_request(row), "tools", "functions")
    template_kwargs = structured(_first_filled(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise RowError(f"chat_template_kwargs must be an object, not {brief(template_kwargs)}")
    return Chat(messages, to_tools(tools), prompt_length, template_kwargs, events)


def _repeats(messages: list[Message], asked: Sequence[Message]) -> bool:
    """Says whether `messages` have the text of each message of a prompt. The assistant's don't count in either."""
    texts = {message["content"] for message in messages if message["role"] != "assistant"}
    wanted = {message["content"] for message in asked if message["role"] != "assistant"}
    return all(any(part.strip() in text for text in texts) for part in wanted - texts)


def _system_messages(row: Row) -> list[Message]:
    system = row.get("system") or row.get("system_prompt")
    if not system and (system := formats.maybe_structured(_first_filled(row, *formats.GEMINI_SYSTEMS))):
        system = as_list(system.get("parts", system) if isinstance(system, dict) else system)
    if not system and "instructions" in row and any(_is_conversation(peek(row, name)) for name in ("input", "output")):
        system = row["instructions"]  # as in OpenAI's Responses API
    if not system or (is_blank(system) and not isinstance(system, str)):
        return []
    return [_to_message({"role": "system", "content": [system] if isinstance(system, dict) else system})]


def _request(row: Row) -> Row:
    """Returns the object in which OpenAI's pairs keep their messages and tools, or an empty one."""
    request = formats.maybe_structured(peek(row, "input"))
    return request if isinstance(request, dict) and "messages" in request else {}


def holds_messages(row: Row, column: str) -> bool:
    """Says whether a column holds messages. Its name can tell that of JSON text whose content doesn't."""
    value = row[column]
    if not isinstance(value, str) or formats.is_prose(value):
        return isinstance(value, list | dict)
    is_named = column in CHAT_COLUMNS and isinstance(formats.maybe_structured(value), list)
    return is_named or bool(column == "input" and _request(row)) or _mostly(row, column, _is_conversation)


def _begins_like_messages(value: Any) -> bool:
    """Python's spelling of a list of messages counts too, so that it is refused and not learned."""
    return bool(_LIST_OF_MESSAGES.match(value)) if isinstance(value, str) else isinstance(value, list)


def _is_conversation(value: Any) -> bool:
    if isinstance(value, dict) or _begins_like_messages(value):
        return True
    items = [item for item in as_list(formats.maybe_structured(value)) if isinstance(item, dict)]
    return any(_is_message(item) or (item.get("type") == "function_call" and "call_id" in item) for item in items)


def _is_message(fields: Row) -> bool:
    """Says whether an object has a known role, and something to say."""
    speaker = str(peek(fields, "role") or peek(fields, "from")).lower()
    return speaker in _ROLES and not fields.keys().isdisjoint(("content", "value", "parts", "tool_calls"))


def _is_numbers(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(re.fullmatch(r"\[?\s*\d[\d\s,]*\]?", value)))


def _mostly(row: Row, column: str, test: Callable[[Any], bool]) -> bool:
    """Says whether a row's value passes a test, and at least half of those in its file's first rows do too.

    So a column is read in one way, even if one text in it happens to look like something else.
    """
    container = row.container if isinstance(row, formats.Watched) else None
    return test(row[column]) and (container is None or _passes_in_first_rows(container, column, test))


@functools.lru_cache(maxsize=4096)
def _passes_in_first_rows(container: Container, column: str, test: Callable[[Any], bool]) -> bool:
    votes = 0
    for record in itertools.islice(read_chunk(Chunk(container, 0, container.file.size)), PEEKED_ROWS):
        with suppress(RowError):
            if not is_blank(value := record.decode().get(column)):
                votes += 1 if test(value) else -1
    return votes >= 0


def to_messages(value: Any, column: str) -> list[Message]:
    """Normalises a list of messages, or one message."""
    value = structured(value, column)
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    if messages := formats.plain_messages(value):
        return messages
    items = as_list(value) if isinstance(value, dict | list) else []
    messages = [_to_message(raw) for item in items for raw in _spell_out(structured(item, "a message"), column)]
    if not messages:
        raise RowError(f"{column} must be a list of messages, not {brief(value)}")
    return _join_turns(messages)


def _spell_out(item: Any, column: str) -> list[Fields]:
    if isinstance(item, list) and len(item) == 2 and column == "history":  # Alpaca's
        item = {"input": item[0], "output": item[1]}
    if not isinstance(item, dict):
        raise _unknown_shape(f"a message must be an object with a role and content, not {brief(item)}")
    if item.get("parts") is not None and item.get("content") is None:
        return _from_gemini(item)
    if item.get("role") or item.get("from"):
        return [_without(item, "type") if item.get("type") == "message" else item]
    for question, answer in _EXCHANGES:
        if item.keys() >= {question, answer} or item.keys() in ({question}, {answer}):  # Parquet leaves out a null
            system = [] if is_blank(item.get("system")) else [{"role": "system", "content": item["system"]}]
            answered = _without(item, "system", question, answer) | {"role": "assistant", "content": item.get(answer)}
            return [*system, {"role": "user", "content": item.get(question)}, answered]

    # In OpenAI's Responses API, these items have a type and no role.
    if item.get("type") == "function_call":
        call = _without(item, *marks.MESSAGE_MARKS)
        return [_without(item, *call) | {"role": "assistant", "tool_calls": [call]}]
    if item.get("type") == "function_call_output":
        return [_without(item, "type", "output") | {"role": "tool", "content": item.get("output")}]
    if item.get("type") == "reasoning":  # it has no parts if it is encrypted, or was withheld
        parts = as_list(_first_filled(item, "content", "summary") or [])
        return [{"role": "assistant", "content": [part]} for part in parts]
    raise _unknown_shape(f"a message has no role: {brief(item)}")


def _from_gemini(item: Fields) -> list[Fields]:
    """Reads Gemini's content. A part's key says what it holds, and the results of functions are among the user's."""
    results = []
    parts: list[Any] = []
    for part in as_list(item["parts"]):
        part = part if isinstance(part, dict) else {"text": part}
        result = _first_filled(part, "functionResponse", "function_response")
        if isinstance(result, dict) and result.get("response") is not None:
            content = result["response"]
            text = content if isinstance(content, str) else _as_json(content, "a tool's result")
            others = _without(result, "response", "id")
            results.append(others | {"role": "tool", "content": text, "call_id": result.get("id")})
        elif call := _first_filled(part, "functionCall", "function_call"):
            parts.append(part | {"type": "tool_call", "tool_call": call})
        elif part.get("text") is not None:
            parts.append(part | {"type": "reasoning" if part.get("thought") else "text"})
        elif names := [name for name, value in part.items() if value is not None and not name.startswith("thought")]:
            raise RowError(f"a message has a part with {brief(names[0])}. isotrain trains on text only")
    if results and not parts:
        return results
    return [*results, _without(item, "parts") | {"role": item.get("role") or "user", "content": parts}]


def _to_message(raw: Fields) -> Message:
    """Normalises one message. Keys that mean nothing here stay on it, where they are read or named as unused."""
    speaker = str(raw.get("role") or raw.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise _unknown_shape(f"a message has the unknown role {brief(speaker)}")
    role = _ROLES[speaker]
    marks.refuse_media(raw, "a message")
    body = _read_body(raw, speaker)
    if (body.reasoning or body.calls) and role != "assistant":
        raise RowError(f"a {role} message has reasoning or tool calls, which only the assistant's may have")

    message = body.to_message(role, marks.message_weight(raw))
    message |= {name: value for name, value in raw.items() if name not in _REWRITTEN and value is not None}
    if len(message) > 2:
        marks.refuse_masks(message, message)
    if not any(body) and _first_present(raw, "content", "value") is None and formats.other_keys(message):
        message["lacks_content"] = None  # which is a mistake, unless the template reads what it has instead
    if speaker in ("developer", "ipython", "environment"):
        message["given_role"] = speaker
    if role == "tool" and (call_id := _first_filled(raw, "tool_call_id", "call_id")):
        message["tool_call_id"] = call_id
    return message


class Body(NamedTuple):
    """A body is what a message says."""

    text: str
    reasoning: str
    calls: list[Fields]

    def to_message(self, role: str, weight: float | None) -> Message:
        message: Message = {"role": role, "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = message["thinking"] = self.reasoning  # templates read one or the other
        if self.calls:
            message["tool_calls"] = self.calls
        if weight is not None and (weight != 1 or role != "assistant"):
            message["weight"] = weight
        return message


def _read_body(raw: Fields, speaker: str) -> Body:
    """Returns a message's text, its reasoning and its tool calls, wherever it keeps them."""
    content = _first_present(raw, "content", "value")
    if is_blank(content) and raw.get("refusal"):
        content = raw["refusal"]
    reasoning = next(filter(None, map(raw.get, _REASONING_KEYS)), "")
    if not isinstance(reasoning, str):
        raise RowError(f"a message's reasoning must be text, not {brief(reasoning)}")
    calls = to_calls(raw.get("tool_calls") or raw.get("function_call"))

    if speaker in ("function_call", "tool_call"):
        return Body("", reasoning, calls + to_calls(content))
    if isinstance(content, str | None):
        return Body(content or "", reasoning, calls)
    if _ROLES[speaker] == "tool" and not (isinstance(content, list) and all(map(_is_a_part, content))):
        return Body(_as_json(content, "a tool's result"), reasoning, calls)  # which may be any JSON
    if not isinstance(content, list):
        return Body(as_text({"a message's content": content}, "a message's content"), reasoning, calls)
    parts = read_parts(content)
    return Body(parts.text, _paragraphs(list(dict.fromkeys([reasoning, parts.reasoning]))), calls + parts.calls)


def _is_a_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS)


def read_parts(parts: list[Any]) -> Body:
    text = reasoning = ""
    calls = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
            raise RowError(f"a message has a content part of type {brief(kind)}. isotrain trains on text only")
        marks.refuse_media(part, "a content part")
        if marks.message_weight(part) is not None:
            raise _unknown_shape("a content part is marked, but a turn is never learned in part")
        value = _first_present(part, "text", "value", kind, "content")
        if kind == "tool_call":
            calls += to_calls(value or part)
        elif not isinstance(value, str):
            raise RowError(f"a content part holds no text: {brief(part)}")
        elif kind in _REASONING_PARTS:
            reasoning += value
        else:
            text += value
    return Body(text, reasoning, calls)


def _join_turns(messages: list[Message]) -> list[Message]:
    """Joins the messages that make one turn of the assistant's, as many formats give each call one of its own."""
    if all(earlier["role"] != message["role"] for earlier, message in itertools.pairwise(messages)):
        return messages
    turns: list[list[Message]] = []
    runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message["role"])]
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        results_follow = following and following[0]["role"] == "tool"
        is_one_turn = any("tool_calls" in message for message in (run if results_follow else run[-1:]))
        turns.append(run[:1])
        for earlier, message in itertools.pairwise(run):
            if is_one_turn or _is_only_reasoning(earlier):  # which belongs to the answer after it
                turns[-1].append(message)
            else:
                turns.append([message])
    return [turn[0] if len(turn) == 1 else _join(turn) for turn in turns]


def _join(turn: list[Message]) -> Message:
    weights = {each.get("weight", 1) for each in turn if "weight" in each or not _is_only_reasoning(each)}
    body = Body(
        _paragraphs([message["content"] for message in turn]),
        _paragraphs([message.get("reasoning_content", "") for message in turn]),
        [call for message in turn for call in message.get("tool_calls", [])],
    )
    others = {name: message[name] for message in turn for name in formats.other_keys(message)}
    return body.to_message("assistant", marks.PARTLY if len(weights) > 1 else min(weights, default=1)) | others


def _is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not message["content"] and "tool_calls" not in message


def to_calls(raw: Any) -> list[Fields]:
    """Normalises one tool call or a list of them. The arguments become an object."""
    calls = []
    for raw_call in as_list(structured(raw, "a tool call") or []):
        function, wrapper = _unwrap_function(raw_call, "a tool call")
        given = _first_present(function, "arguments", "parameters", "args", "input")
        for name, value in _without(function, "name", "type", "id", "call_id", "index", "status").items():
            if given is None and not is_blank(value):
                raise RowError(f"a tool call has no arguments, but has {brief(name)}. Name them arguments")
        arguments = structured(given, "a tool call's arguments") or {}
        if not isinstance(arguments, dict):
            raise RowError(f"a tool call's arguments must be an object, not {brief(arguments)}")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        call_id = _first_filled(wrapper, "call_id", "id")
        calls.append({"id": call_id} | call if call_id else call)
    return calls


def to_tools(raw: Any) -> list[Fields]:
    """Normalises one tool's schema, or a list of them."""
    tools = []
    for item in as_list(structured(raw, "tools") or []):
        raw_tool = structured(item, "a tool")
        filled = [name for name, value in raw_tool.items() if value is not None] if isinstance(raw_tool, dict) else []
        if filled in (["functionDeclarations"], ["function_declarations"]):  # Gemini lists its functions in one tool
            tools += to_tools(raw_tool[filled[0]])
            continue
        fields, wrapper = _unwrap_function(raw_tool, "a tool")
        function = {}
        for name, value in fields.items():
            if name in _SCHEMAS:
                function["parameters"] = structured(value, "a tool's parameters")
            elif not (fields is wrapper and name == "type" and value == "function"):  # the Responses API's is bare
                function[name] = value
        tools.append({"type": "function", "function": function})
    return tools


def _unwrap_function(raw: Any, what: str) -> tuple[Fields, Fields]:
    """Returns the function of a tool or call, which comes bare or inside `{"function": ...}`, and the outer object."""
    raw = structured(raw, what)
    function = structured(raw.get("function", raw), what) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} must be an object with a name, not {brief(raw)}")
    _as_json(function, what)  # only to check that a template could write it
    return function, raw


def _as_json(value: Any, what: str) -> str:
    """Returns JSON text. It refuses the dates, decimals and bytes that Parquet can hold, whose spelling is lost."""

    def refuse(other: Any) -> None:
        raise RowError(f"{what} holds a {type(other).__name__} value, which JSON lacks. Store it as JSON text")

    return json.dumps(value, ensure_ascii=False, default=refuse)


def _first_filled(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't blank, or None."""
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return fields[name]
    return None


def _first_present(fields: Fields, *names: str) -> Any:
    """Returns the first of the named fields that isn't null, or None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
