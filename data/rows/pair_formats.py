"""Knows the row formats for preference data: which columns hold a pair's prompt, and which its two answers."""

from collections.abc import Collection, Sequence
from typing import Any

from isotrain.configs.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import Row
from isotrain.data.rows.columns import (
    CHAT_EXTRAS,
    CHAT_SIDE_COLUMNS,
    as_messages,
    as_text,
    format_of,
    formats_among,
    holds_messages,
    lead_in,
    match_format,
    plain_prompt,
    prompt_messages,
    to_chat,
    unknown_format,
    without_weights,
)
from isotrain.data.rows.formats import Document
from isotrain.data.rows.marks import MEDIA, ROW_WEIGHTS
from isotrain.data.rows.messages import Chat, Message, to_messages
from isotrain.data.rows.values import maybe_structured, peek, structured

# A format is the names of the chosen and the rejected side's columns, or of one that holds both.
_USUAL: list[tuple[str, ...]] = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]
_OTHERS: list[tuple[str, ...]] = [
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_messages"),
    *((chosen, "rejected_response") for chosen in ("response", "output", "messages", "conversations", "conversation")),
    ("completions",),
]
# The prompt is in the first of these columns that a row fills.
_PROMPTS = ("prompt", "conversations", "question", "instruction", "input", "messages")
_SIDE_PROMPTS = ("conversation", "contents", "query", "problem")
_QUESTIONS = ("question", "instruction", "input", "query", "problem")  # text in these goes through the chat template
_EXTRAS = (*_PROMPTS, *CHAT_EXTRAS, "context", "history", "margin")
SIDE_COLUMNS = (*_SIDE_PROMPTS, *CHAT_SIDE_COLUMNS, *ROW_WEIGHTS, *MEDIA)


def select_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the columns of a file that hold what `parse_pair` reads."""
    needed = set(_EXTRAS).union(*_matching_formats(names, config))
    return [name for name in names if name in needed]


def parse_pair(row: Row, config: DataConfig) -> list[Document | Chat]:
    """Returns the chosen and the rejected side, each with the prompt."""
    columns = format_of(row, lambda names: _matching_formats(names, config))
    prompt_column = _prompt_column(row, columns)
    if len(columns) == 1:
        return _to_chats(row, prompt_column, *_scored_answers(row))

    chosen, rejected = columns[-2:]
    is_question = config.data_type == "conversation" or (config.data_type == "auto" and prompt_column in _QUESTIONS)
    if is_question or any(holds_messages(row, column) for column in (prompt_column, chosen, rejected) if column):
        chosen_messages = as_messages(row, chosen, "assistant")
        rejected_messages = as_messages(row, rejected, "assistant")
        if rejected == "rejected_response":
            rejected_messages = _in_place_of_answer(chosen_messages, rejected_messages)
        return _to_chats(row, prompt_column, chosen_messages, rejected_messages)

    prompt = ""
    if prompt_column:
        prompt = plain_prompt(row, prompt_column, config.data_type, columns)
    first, second = as_text(row, chosen), as_text(row, rejected)
    if first.startswith(prompt) and second.startswith(prompt):
        first, second = first.removeprefix(prompt), second.removeprefix(prompt)
    return [Document(first, prompt), Document(second, prompt)]


def _matching_formats(names: Collection[str], config: DataConfig) -> list[tuple[str, ...]]:
    if config.text_keys:
        return match_format(names, [tuple(config.text_keys)])
    for formats in (_USUAL, _OTHERS):
        matches = formats_among(names, formats)
        if matches:
            return matches
    raise unknown_format(names, _USUAL)


def _prompt_column(row: Row, columns: tuple[str, ...]) -> str | None:
    """Returns None if only the sides hold the prompt."""
    side_prompts = [name for name in _SIDE_PROMPTS if _adds_to_sides(row, name, columns)]
    candidates = [name for name in (*_PROMPTS, *side_prompts) if name not in columns]
    if len(columns) == 3:
        candidates = [columns[0]]
    for name in candidates:
        if peek(row, name):
            return name
    for name in candidates:
        if name in _QUESTIONS and name != "input" and peek(row, name) == "":
            return name  # the question is missing, which drops the pair
    return None


def _adds_to_sides(row: Row, name: str, columns: tuple[str, ...]) -> bool:
    """Says whether a column holds anything but text that both sides already have, as whole transcripts do."""
    value = peek(row, name)
    if maybe_structured(value) in (None, []):
        return False
    if not isinstance(value, str) or not value:
        return True
    return not all(_is_transcript(row[side], value) for side in columns)


def _is_transcript(side: Any, question: str) -> bool:
    """Says whether a side is text that opens with the question, after at most a speaker's name such as `Human:`."""
    if not isinstance(side, str):
        return False
    before, found, _ = side.partition(question)
    return bool(found) and len(before.split()) <= 1


def _scored_answers(row: Row) -> tuple[list[Message], list[Message]]:
    """Reads Gemini's `completions`, and returns the one with the higher score first."""
    completions = structured(row["completions"], "completions")
    try:
        worse, better = sorted(completions, key=lambda item: float(item["score"]))
        if worse["score"] != better["score"]:
            chosen, rejected = (to_messages(item["completion"], "completions", "assistant") for item in (better, worse))
            return chosen, rejected
    except (KeyError, TypeError, ValueError):
        pass
    raise RowError(f"completions must be two objects, with a completion and unequal scores, not {brief(completions)}")


def _in_place_of_answer(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Returns the whole of ms-swift's rejected side, which replaces what follows the chosen side's last question."""
    questions = [number for number, message in enumerate(chosen) if message["role"] == "user"]
    if not questions or rejected[0]["role"] != "assistant":
        return rejected
    if chosen[-1]["role"] != "assistant":
        raise RowError("rejected_response has no chosen answer beside it. End the messages with the assistant's")
    return chosen[: questions[-1] + 1] + rejected


def _to_chats(
    row: Row, prompt_column: str | None, chosen: list[Message], rejected: list[Message]
) -> list[Document | Chat]:
    """Returns the two sides as chats that each begin with the prompt."""
    sides_hold_prompt = chosen[0]["role"] not in ("assistant", "tool")  # whether or not a column repeats it
    prompt: list[Message] = []
    if prompt_column and not (sides_hold_prompt and (prompt_column == "messages" or not row[prompt_column])):
        prompt = prompt_messages(row, prompt_column)
    earlier = min(lead_in(prompt, chosen), lead_in(prompt, rejected), key=len)
    if not earlier and not sides_hold_prompt:
        raise RowError("the pair has no prompt. Put it in a column named prompt, or at the start of both sides")

    prompt_length = len(earlier)
    if sides_hold_prompt:  # then it is the messages that they have in common, short of their last
        for first, second in zip(without_weights(chosen[:-1]), without_weights(rejected[:-1]), strict=False):
            if first != second:
                break
            prompt_length += 1
    if sides_hold_prompt != (rejected[0]["role"] not in ("assistant", "tool")):
        raise RowError("only one side of the pair begins with the prompt. Put it at the start of both, or of neither")
    first_chat = to_chat(earlier + chosen, row, prompt_length, prompt)
    second_chat = to_chat(earlier + rejected, row, prompt_length)
    second_chat.events = []  # they are the row's, and count once
    return [first_chat, second_chat]
