"""Reads preference pairs in their many formats, and encodes each as one prompt with two answers."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from isotrain.common.errors import RowError, brief
from isotrain.configs.schema import DataConfig
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.encoder import Encoder
from isotrain.data.files.container import Row
from isotrain.data.options import dialects, marks
from isotrain.data.rows import formats
from isotrain.data.rows.formats import Chat, Document, Format, Message, Watched, as_text, peek
from isotrain.data.rows.tokenizer import Encoded, TextTokenizer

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

    sides = columns[-2:]
    is_question = config.data_type == "conversation" or (config.data_type == "auto" and prompt_column in _QUESTIONS)
    if is_question or any(dialects.holds_messages(row, column) for column in (prompt_column, *sides) if column):
        chosen, rejected = (dialects.as_messages(row, column, "assistant") for column in sides)
        questions = [number for number, message in enumerate(chosen) if message["role"] == "user"]
        # ms-swift's rejected side replaces what follows the chosen side's last question.
        if sides[1] == "rejected_response" and questions and rejected[0]["role"] == "assistant":
            if chosen[-1]["role"] != "assistant":
                raise RowError("rejected_response has no chosen answer beside it")
            rejected = chosen[: questions[-1] + 1] + rejected
        return _to_chats(row, prompt_column, chosen, rejected)

    prompt = dialects.plain_prompt(row, prompt_column, config.data_type, columns) if prompt_column else ""
    answers = [as_text(row, column) for column in sides]
    repeated = prompt if all(answer.startswith(prompt) for answer in answers) else ""
    return [Document(answer.removeprefix(repeated), prompt) for answer in answers]


def _matching_formats(names: Collection[str], config: DataConfig) -> list[Format]:
    if config.text_keys:
        return formats.match_format(names, [tuple(config.text_keys)])
    matches = formats.formats_among(names, _USUAL) or formats.formats_among(names, _OTHERS)
    return matches or formats.match_format(names, _USUAL)  # whose error names only those


def _prompt_column(row: Row, columns: Format) -> str | None:
    """Returns None if only the sides hold the prompt."""
    names = [*_PROMPTS, *(name for name in _SIDE_PROMPTS if _adds_to_sides(row, name, columns))]
    candidates = [columns[0]] if len(columns) == 3 else [name for name in names if name not in columns]
    filled = [name for name in candidates if peek(row, name)]
    # A question that is empty drops the pair.
    empty = [name for name in candidates if name in _QUESTIONS and name != "input" and peek(row, name) == ""]
    return next(iter(filled + empty), None)


def _adds_to_sides(row: Row, name: str, columns: Format) -> bool:
    """It doesn't if both sides are transcripts that open with its text, after at most a name such as `Human:`."""
    value = peek(row, name)
    if formats.maybe_structured(value) in (None, []):
        return False
    if not value or not all(isinstance(text, str) and value in text for text in [value, *map(row.get, columns)]):
        return True
    return any(len(row[side].partition(value)[0].split()) > 1 for side in columns)


def _scored_answers(row: Row) -> tuple[list[Message], list[Message]]:
    """Reads Gemini's `completions`, and returns the one with the higher score first."""
    completions = formats.structured(row["completions"], "completions")
    with suppress(KeyError, TypeError, ValueError):
        worse, better = sorted(completions, key=lambda item: float(item["score"]))
        if worse["score"] != better["score"]:
            return _as_answer(better["completion"]), _as_answer(worse["completion"])
    raise RowError(f"completions must be two objects, with a completion and unequal scores, not {brief(completions)}")


def _as_answer(value: Any) -> list[Message]:
    is_text = isinstance(value, str)  # even if it is JSON
    return dialects.to_messages({"role": "assistant", "content": value} if is_text else value, "completions")


def _to_chats(row: Row, column: str | None, chosen: list[Message], rejected: list[Message]) -> list[Document | Chat]:
    """Returns the two sides as chats that each begin with the prompt, which is in `column` if that is given."""
    sides_hold_prompt = chosen[0]["role"] not in ("assistant", "tool")  # whether or not a column repeats it
    if sides_hold_prompt != (rejected[0]["role"] not in ("assistant", "tool")):
        raise RowError("only one side of the pair begins with the prompt. Put it at the start of both, or of neither")
    prompt: list[Message] = []
    if column and not (sides_hold_prompt and (column == "messages" or not row[column])):
        prompt = dialects.prompt_messages(row, column)
    earlier = min(dialects.lead_in(prompt, chosen), dialects.lead_in(prompt, rejected), key=len)
    if not earlier and not sides_hold_prompt:
        raise RowError("the pair has no prompt. Put it in a column named prompt, or at the start of both sides")

    prompt_length = len(earlier)
    if sides_hold_prompt:  # then it is the messages that they have in common, short of their last
        prompt_length += _shared_length(dialects.comparable(chosen[:-1]), dialects.comparable(rejected[:-1]))
    first = dialects.to_chat(earlier + chosen, row, prompt_length, prompt)
    second = dialects.to_chat(earlier + rejected, row, prompt_length)
    second.events = []  # they are the row's, and count once
    return [first, second]


def _shared_length(first: Any, second: Any) -> int:
    """Returns the length of the prefix that two lists or arrays have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


class PairEncoder(Encoder):
    """Encodes a pair as one sample. Its children are the chosen and the rejected answer; its `extra` is the margin."""

    sequences = 2
    is_scored = False  # whether a reward model scores it, which uses the margin and the template's whole output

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
        if row.get("margin") and not self.is_scored:
            row.used.remove("margin")
        marks.refuse_row_media(row, texts)
        if marks.has_no_weight(row):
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

    def finish(self, texts: list[Encoded], extra: tuple[float, bool | None], counts: Counter[str]) -> list[Sample]:
        margin, has_plain_prompt = extra
        is_chat = has_plain_prompt is None
        sides, first_targets = [], []
        for text in texts:
            ids, labels = text if is_chat else self.enclose(text)
            targets = np.flatnonzero(labels != IGNORED)
            if not len(targets):
                counts["empty"] += 1
                return []
            end = targets[-1] + 1
            if self.is_scored:  # up to the token that transformers scores, which is the last that isn't padding
                end = np.flatnonzero(ids != self.text_tokenizer.fixed_padding).max(initial=0) + 1
            sides.append(Sample(ids[:end], labels[:end]))
            first_targets.append(int(targets[0]))

        chosen, rejected = sides
        if np.array_equal(chosen.ids, rejected.ids):
            counts["identical"] += 1
            return []
        if max(len(chosen), len(rejected)) > self.config.max_seq_len:
            counts.update(too_long=1, lost_tokens=len(chosen) + len(rejected))
            return []
        # Tokens can merge across the end of the prompt, and differently on each side. Only what is the same on both
        # is shared; the rest goes to the children. With no prompt given, all that they have in common is the prompt.
        shared = _shared_length(chosen.ids[:-1], rejected.ids[:-1])
        if not self.is_scored:
            if is_chat or has_plain_prompt:
                shared = min(shared, *first_targets)
            if not shared:
                counts["empty"] += 1  # with nothing before them, the answers' first tokens have no probability
                return []
        ids = np.concatenate([chosen.ids, rejected.ids[shared:]])
        labels = np.concatenate([np.full(shared, IGNORED), chosen.labels[shared:], rejected.labels[shared:]])
        return [Sample(ids, labels, (len(chosen) - shared, len(rejected) - shared), margin)]

    def tally(self, samples: Sequence[Sample]) -> dict[str, int]:
        chosen_labels = (sample.labels[: -sample.children[1]] for sample in samples)
        return {"chosen_tokens": sum(int(np.count_nonzero(labels != IGNORED)) for labels in chosen_labels)}


class RewardEncoder(PairEncoder):
    """Encodes pairs for a reward model, which scores the template's whole output, as a user's tokenizer gives it."""

    is_scored = True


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
    with suppress(TypeError, ValueError):
        if math.isfinite(margin := float(row.get("margin") or 0)):
            return margin
    raise RowError(f"margin must be a number, not {brief(row['margin'])}")
