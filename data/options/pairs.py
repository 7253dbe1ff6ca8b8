"""Reads preference pairs in their many formats, and encodes each as one prompt with two answers."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from isotrain.common.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.encoder import Encoded, Encoder
from isotrain.data.files.container import Row
from isotrain.data.options.column_dialects import (
    as_messages,
    comparable,
    holds_messages,
    lead_in,
    plain_prompt,
    prompt_messages,
    to_chat,
)
from isotrain.data.options.marks import has_no_weight, refuse_row_media
from isotrain.data.options.message_dialects import to_messages
from isotrain.data.rows import formats
from isotrain.data.rows.formats import Document, Format, Watched, as_text, maybe_structured, peek, structured
from isotrain.data.rows.messages import Chat, Message
from isotrain.data.rows.tokenizer import TextTokenizer

# A format is the names of the chosen and the rejected side's columns, or of one that holds both.
_USUAL: list[Format] = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]
_OTHERS: list[Format] = [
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
_EXTRAS = (*_PROMPTS, *formats.CHAT_EXTRAS, "context", "history", "margin")


def parse_pair(row: Row, config: DataConfig) -> list[Document | Chat]:
    """Returns the chosen and the rejected side, each with the prompt."""
    columns = formats.format_of(row, lambda names: _matching_formats(names, config))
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

    prompt = plain_prompt(row, prompt_column, config.data_type, columns) if prompt_column else ""
    first, second = as_text(row, chosen), as_text(row, rejected)
    if first.startswith(prompt) and second.startswith(prompt):
        first, second = first.removeprefix(prompt), second.removeprefix(prompt)
    return [Document(first, prompt), Document(second, prompt)]


def _matching_formats(names: Collection[str], config: DataConfig) -> list[Format]:
    if config.text_keys:
        return formats.match_format(names, [tuple(config.text_keys)])
    matches = formats.formats_among(names, _USUAL) or formats.formats_among(names, _OTHERS)
    return matches or formats.match_format(names, _USUAL)  # whose error names only those


def _prompt_column(row: Row, columns: Format) -> str | None:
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


def _adds_to_sides(row: Row, name: str, columns: Format) -> bool:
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
            return _as_answer(better["completion"]), _as_answer(worse["completion"])
    except (KeyError, TypeError, ValueError):
        pass
    raise RowError(f"completions must be two objects, with a completion and unequal scores, not {brief(completions)}")


def _as_answer(value: Any) -> list[Message]:
    return [{"role": "assistant", "content": value}] if isinstance(value, str) else to_messages(value, "completions")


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
        for first, second in zip(comparable(chosen[:-1]), comparable(rejected[:-1]), strict=False):
            if first != second:
                break
            prompt_length += 1
    if sides_hold_prompt != (rejected[0]["role"] not in ("assistant", "tool")):
        raise RowError("only one side of the pair begins with the prompt. Put it at the start of both, or of neither")
    first_chat = to_chat(earlier + chosen, row, prompt_length, prompt)
    second_chat = to_chat(earlier + rejected, row, prompt_length)
    second_chat.events = []  # they are the row's, and count once
    return [first_chat, second_chat]


class _Side(NamedTuple):
    """One side of a pair is the tokens of the prompt and one answer."""

    ids: Ints
    labels: Ints
    first_target: int


def shared_length(first: Ints, second: Ints) -> int:
    """Returns the length of the prefix that two sequences have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class PairEncoder(Encoder):
    """Encodes a pair as one sample. Its children are the chosen and the rejected answer; its `extra` is the margin."""

    sequences = 2
    keeps_endings = False  # whether to keep what a template writes after the last end-of-turn token
    uses_margin = False  # whether the objective that goes with this encoder does

    def select(self, names: Sequence[str]) -> list[str]:
        needed = set(_EXTRAS).union(*_matching_formats(names, self.config))
        return [name for name in names if name in needed]

    def side_columns(self, names: Sequence[str]) -> Collection[str]:
        return (*_SIDE_PROMPTS, *formats.CHAT_SIDE_COLUMNS, *formats.ROW_WEIGHTS, *formats.MEDIA)

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """Returns the two sides, with the margin and whether plain text has a prompt. The latter is None for chats."""
        chosen, rejected = parse_pair(row, self.config)
        return [chosen, rejected], (_margin(row), None if isinstance(chosen, Chat) else bool(chosen.prompt))

    def screen(self, row: Watched, texts: list[Document | Chat], counts: Counter[str]) -> bool:
        chosen, rejected = texts
        refuse_row_media(row, texts)
        if has_no_weight(row):
            counts["no_weight"] += 1
            return False
        if chosen == rejected:  # `finish` drops and counts these, empty or not
            return True
        if any(map(self.has_blank_question, texts)) or self.has_blank_answer(chosen):
            counts["blank"] += 1
            return False
        if self.has_blank_answer(rejected):
            counts["blank_rejected"] += 1
        return True

    def unused_columns(self, row: Watched) -> list[str]:
        if row.get("margin") and not self.uses_margin:
            return [*row.unused(), "margin"]
        return row.unused()

    def finish(self, texts: list[Encoded], extra: tuple[float, bool | None], counts: Counter[str]) -> list[Sample]:
        margin, has_plain_prompt = extra
        is_chat = has_plain_prompt is None
        chosen, rejected = (self._to_side(text, is_chat) for text in texts)
        if chosen is None or rejected is None:
            counts["empty"] += 1
            return []
        if np.array_equal(chosen.ids, rejected.ids):
            counts["identical"] += 1
            return []
        if max(len(chosen.ids), len(rejected.ids)) > self.config.max_seq_len:
            counts.update(too_long=1, lost_tokens=len(chosen.ids) + len(rejected.ids))
            return []

        # Tokens can merge across the end of the prompt, and differently on each side. Only what is the same on both
        # is shared; the rest goes to the children. With no prompt given, all that they have in common is the prompt.
        shared = min(shared_length(chosen.ids, rejected.ids), len(chosen.ids) - 1, len(rejected.ids) - 1)
        if not self.keeps_endings:
            if is_chat or has_plain_prompt:
                shared = min(shared, chosen.first_target, rejected.first_target)
            if not shared:
                counts["empty"] += 1  # with nothing before them, the answers' first tokens have no probability
                return []
        ids = np.concatenate([chosen.ids, rejected.ids[shared:]])
        labels = np.concatenate([np.full(shared, IGNORED), chosen.labels[shared:], rejected.labels[shared:]])
        children = (len(chosen.ids) - shared, len(rejected.ids) - shared)
        return [Sample(ids, labels, children, margin)]

    def tally(self, samples: Sequence[Sample]) -> dict[str, int]:
        chosen_tokens = 0
        for sample in samples:
            without_rejected = sample.labels[: -sample.children[1]]
            chosen_tokens += int(np.count_nonzero(without_rejected != IGNORED))
        return {"chosen_tokens": chosen_tokens}

    def _to_side(self, text: Encoded, is_chat: bool) -> _Side | None:
        """Returns None for a side that has nothing to learn."""
        if not is_chat:
            text = self.enclose(text)
        ids, labels = text
        targets = np.flatnonzero(labels != IGNORED)
        if not len(targets):
            return None
        end = targets[-1] + 1
        if self.keeps_endings:  # up to the token that transformers scores, which is the last that isn't padding
            end = np.flatnonzero(ids != self.text_tokenizer.fixed_padding).max(initial=0) + 1
        return _Side(ids[:end], labels[:end], int(targets[0]))


class RewardEncoder(PairEncoder):
    """Encodes pairs for a reward model, which scores the template's whole output, as a user's tokenizer gives it."""

    keeps_endings = True
    uses_margin = True


def choose_padding(text_tokenizer: TextTokenizer, fixed_id: int | None) -> int:
    """Sets the padding token for a reward model, and returns its id.

    transformers scores the last token that isn't padding, so unless it is fixed, it is one that never ends a text.
    """
    tokenizer = text_tokenizer.tokenizer
    if fixed_id is not None and 0 <= fixed_id < len(tokenizer):
        tokenizer.pad_token_id = text_tokenizer.fixed_padding = fixed_id
        return fixed_id
    unusable = {None, tokenizer.eos_token, *text_tokenizer.new_special_tokens}
    if text_tokenizer.template:
        unusable.update(text_tokenizer.template.ends)
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    choices = [tokenizer.pad_token, tokenizer.unk_token, *special_tokens, "<|pad|>"]
    padding = next(token for token in choices if token not in unusable)
    tokenizer.add_special_tokens({"pad_token": padding})
    return int(tokenizer.pad_token_id)


def _margin(row: Row) -> float:
    try:
        margin = float(row.get("margin") or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"margin must be a number, not {brief(row['margin'])}")
    return margin
