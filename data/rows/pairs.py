"""Encodes preference pairs. In any known spelling, a pair becomes one prompt with two children."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from isotrain.configs.errors import RowError, brief
from isotrain.data.batch import IGNORED, Ints, Sample
from isotrain.data.files.container import Row
from isotrain.data.rows.encoder import Encoded, Encoder, has_blank_answer, has_blank_question, has_null_answer
from isotrain.data.rows.formats import Document
from isotrain.data.rows.marks import has_no_weight, refuse_media
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.pair_formats import SIDE_COLUMNS, parse_pair, select_columns
from isotrain.data.rows.values import Watched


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
    uses_margin = False  # whether the objective that goes with this encoder does

    def select(self, names: Sequence[str]) -> list[str]:
        return select_columns(names, self.config)

    def side_columns(self, names: Sequence[str]) -> Collection[str]:
        return SIDE_COLUMNS

    def parse(self, row: Row) -> tuple[list[Document | Chat], Any]:
        """Returns the two sides, with the margin and whether plain text has a prompt. The latter is None for chats."""
        chosen, rejected = parse_pair(row, self.config)
        if isinstance(chosen, Chat):
            return [chosen, rejected], (_margin(row), None)
        return [chosen, rejected], (_margin(row), bool(chosen.prompt))

    def screen(self, row: Watched, texts: list[Document | Chat], counts: Counter[str]) -> bool:
        chosen, rejected = texts
        refuse_media(row, "the row", row.used)
        if has_no_weight(row, row.used):
            counts["no_weight"] += 1
            return False
        if chosen == rejected:  # `finish` drops and counts these, empty or not
            return True
        if any(map(has_blank_question, texts)) or has_null_answer(chosen):
            counts["blank"] += 1
            return False
        if has_blank_answer(chosen):
            counts["blank_answer"] += 1
        if has_blank_answer(rejected):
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
            end = np.flatnonzero(ids != self.text_tokenizer.tokenizer.pad_token_id).max(initial=0) + 1
        return _Side(ids[:end], labels[:end], int(targets[0]))


class RewardEncoder(PairEncoder):
    """Encodes pairs for a reward model, which scores the template's whole output, as a user's tokenizer gives it."""

    keeps_endings = True
    uses_margin = True


def _margin(row: Row) -> float:
    try:
        margin = float(row.get("margin") or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"margin must be a number, not {brief(row['margin'])}")
    return margin
