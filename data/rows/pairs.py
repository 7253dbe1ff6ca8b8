"""Encodes preference pairs. In any known spelling, a pair becomes one prompt with two children."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.encoder import Encoded, Encoder
from isotrain.data.rows.formats import (
    CHAT_EXTRAS,
    Document,
    as_messages,
    as_text,
    filled,
    is_conversation,
    lead_in,
    match_format,
    plain_prompt,
    prompt_messages,
)
from isotrain.data.rows.messages import Chat, Message, to_chat

_SIDES = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]
_PROMPTS = ("prompt", "conversations", "question", "instruction", "input", "messages")
_QUESTIONS = ("question", "instruction", "input")  # text in these goes through the chat template
_EXTRAS = (*_PROMPTS, *CHAT_EXTRAS, "context", "history", "margin")


class _Side(NamedTuple):
    """One side of a pair is the tokens of the prompt and one answer."""

    ids: Ints
    labels: Ints
    first_target: int


def shared_length(first: Ints, second: Ints) -> int:
    """Returns the length of the prefix that two sequences have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences):
        return int(differences[0])
    return length


class PairEncoder(Encoder):
    """Encodes a pair as one sample. Its children are the chosen and the rejected answer; its `extra` is the margin."""

    sequences = 2
    keeps_endings = False  # whether to keep what a template writes after the last end-of-turn token

    def select(self, names: Sequence[str]) -> list[str]:
        needed = set(_EXTRAS).union(*match_format(names, self._formats()))
        return [name for name in names if name in needed]

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """Returns the two sides, with the margin and whether plain text has a prompt. The latter is None for chats."""
        *named_prompts, chosen, rejected = match_format(filled(row), self._formats())[0]
        prompt_column = next(filter(row.get, named_prompts or _PROMPTS), None)
        if isinstance(row.get("input"), dict):  # OpenAI's form keeps the tools there too
            row = row["input"] | row
        if self._is_chat(row, prompt_column, chosen, rejected):
            return [*_parse_chats(row, prompt_column, chosen, rejected)], (_margin(row), None)

        prompt = ""
        if prompt_column:
            prompt = plain_prompt(row, prompt_column, self.config.data_type)
        first, second = as_text(row, chosen), as_text(row, rejected)
        if first.startswith(prompt) and second.startswith(prompt):
            first, second = first.removeprefix(prompt), second.removeprefix(prompt)
        return [Document(first, prompt), Document(second, prompt)], (_margin(row), bool(prompt))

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

    def _formats(self) -> list[tuple[str, ...]]:
        if self.config.text_keys:
            return [tuple(self.config.text_keys)]
        return [*_SIDES]

    def _is_chat(self, row: Row, prompt_column: str | None, chosen: str, rejected: str) -> bool:
        """Says whether a pair goes through the chat template."""
        for column in (prompt_column, chosen, rejected):
            if column and is_conversation(row[column]):
                return True
        data_type = self.config.data_type
        return data_type == "conversation" or (data_type == "auto" and prompt_column in _QUESTIONS)

    def _to_side(self, text: Encoded, is_chat: bool) -> _Side | None:
        """Returns None for a side that has nothing to learn."""
        if not is_chat:
            text = self.enclose(text)
        ids, labels = text
        targets = np.flatnonzero(labels != IGNORED)
        if not len(targets):
            return None
        end = len(ids) if self.keeps_endings else targets[-1] + 1
        return _Side(ids[:end], labels[:end], int(targets[0]))


class RewardEncoder(PairEncoder):
    """Encodes pairs for a reward model, which scores the template's whole output, as a user's tokenizer gives it."""

    keeps_endings = True


def _parse_chats(row: Row, prompt_column: str | None, chosen_column: str, rejected_column: str) -> list[Chat]:
    """Returns the chosen and the rejected side as chats that each begin with the prompt."""
    chosen = as_messages(row, chosen_column, "assistant")
    rejected = as_messages(row, rejected_column, "assistant")
    sides_hold_prompt = chosen[0]["role"] not in ("assistant", "tool")  # whether or not a column repeats it
    prompt: list[Message] = []
    if prompt_column and not (sides_hold_prompt and prompt_column == "messages"):
        prompt = prompt_messages(row, prompt_column)
    earlier = min(lead_in(prompt, chosen), lead_in(prompt, rejected), key=len)
    if not earlier and not sides_hold_prompt:
        raise RowError(
            "the pair has no prompt. Put it in a column named prompt, "
            f"or at the start of {chosen_column} and {rejected_column}"
        )

    prompt_length = len(earlier)
    if sides_hold_prompt:  # then it is the messages that they have in common, short of their last
        for first, second in zip(chosen[:-1], rejected[:-1], strict=False):
            if first != second:
                break
            prompt_length += 1
    return [to_chat(earlier + chosen, row, prompt_length), to_chat(earlier + rejected, row, prompt_length)]


def _margin(row: Row) -> float:
    try:
        margin = float(row.get("margin") or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"margin must be a number, not {brief(row['margin'])}")
    return margin
