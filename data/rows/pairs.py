"""Preference pairs: any known spelling to one prompt with two children."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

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


def shared_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class PairEncoder(Encoder):
    """A sample's children are the chosen and the rejected answer, and its `extra` is the row's margin."""

    sequences = 2
    keeps_endings = False  # what a template writes after the last end-of-turn token

    def _formats(self) -> list[tuple[str, ...]]:
        return [tuple(self.config.text_keys)] if self.config.text_keys else [*_SIDES]

    def select(self, names: Sequence[str]) -> list[str]:
        needed = {column for columns in match_format(names, self._formats()) for column in columns}
        return [name for name in names if name in {*needed, *_PROMPTS, *CHAT_EXTRAS, "context", "history", "margin"}]

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        *named, chosen, rejected = match_format(filled(row), self._formats())[0]
        prompt = next((name for name in named or _PROMPTS if row.get(name)), None)
        if isinstance(row.get("input"), dict):  # OpenAI's form keeps the tools there too
            row = row["input"] | row
        has_messages = any(is_conversation(row[name]) for name in (prompt, chosen, rejected) if name)
        kind = self.config.data_type
        if (
            has_messages
            or kind == "conversation"
            or (kind == "auto" and prompt in ("question", "instruction", "input"))
        ):
            return [*_chats(row, prompt, chosen, rejected)], (_margin(row), None)
        start = plain_prompt(row, prompt, kind) if prompt else ""
        sides = [as_text(row, side) for side in (chosen, rejected)]
        if all(side.startswith(start) for side in sides):
            sides = [side.removeprefix(start) for side in sides]
        return [Document(side, start) for side in sides], (_margin(row), bool(start))

    def finish(self, texts: list[Encoded], extra: tuple[float, bool | None], counts: Counter[str]) -> list[Sample]:
        margin, has_plain_prompt = extra  # None for chats
        sides = []
        for ids, labels in texts if has_plain_prompt is None else map(self.enclose, texts):
            learned = np.flatnonzero(labels != IGNORED)
            if not len(learned):
                counts["empty"] += 1
                return []
            end = len(ids) if self.keeps_endings else learned[-1] + 1
            sides.append((ids[:end], labels[:end], int(learned[0])))
        (chosen, _, _), (rejected, _, _) = sides
        if np.array_equal(chosen, rejected):
            counts["identical"] += 1
            return []
        if max(len(chosen), len(rejected)) > self.config.max_seq_len:
            counts.update(too_long=1, lost_tokens=len(chosen) + len(rejected))
            return []
        # Tokens can merge across the end of the prompt, and differently on each side. Only what is the same on both
        # is shared; the rest goes to the children. With no prompt given, all that they have in common is the prompt.
        shared = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        if has_plain_prompt is not False and not self.keeps_endings:
            shared = min(shared, *(start for _, _, start in sides))
        if not shared and not self.keeps_endings:
            counts["empty"] += 1  # with nothing before them, the answers' first tokens have no probability
            return []
        ids = np.concatenate([chosen, rejected[shared:]])
        labels = np.concatenate([np.full(shared, IGNORED), *(labels[shared:] for _, labels, _ in sides)])
        return [Sample(ids, labels, (len(chosen) - shared, len(rejected) - shared), margin)]

    def tally(self, samples: Sequence[Sample]) -> dict[str, int]:
        return {"chosen_tokens": sum(int((x.labels[: -x.children[1]] != IGNORED).sum()) for x in samples)}


class RewardEncoder(PairEncoder):
    """A reward model scores the template's whole output, as a user's tokenizer will give it."""

    keeps_endings = True


def _chats(row: Row, prompt: str | None, *sides: str) -> list[Chat]:
    first, second = answers = [as_messages(row, side, "assistant") for side in sides]
    is_whole = first[0]["role"] not in ("assistant", "tool")  # it holds the prompt, whether or not a column repeats it
    asked: list[Message] = prompt_messages(row, prompt) if prompt and not (is_whole and prompt == "messages") else []
    earlier = min((lead_in(asked, answer) for answer in answers), key=len)
    if not earlier and not is_whole:
        raise RowError(
            f"the pair has no prompt. Put it in a column named prompt, or at the start of {' and '.join(sides)}"
        )
    shared = 0
    while is_whole and shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    return [to_chat(earlier + answer, row, len(earlier) + shared) for answer in answers]


def _margin(row: Row) -> float:
    try:
        margin = float(row.get("margin") or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"margin must be a number, not {brief(row['margin'])}")
    return margin
