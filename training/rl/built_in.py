"""The rewards and tools that need no file of the user's."""

import operator
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any, Literal

from isotrain.configs.errors import RowError, brief
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import Message, structured

Completion = str | list[Message]

_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "solution")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII)
# A numbered Markdown heading is no answer.
_MARKED = re.compile(r"####[ \t]*(?!\d+[.)] +\S)(-?\$?\.?\d.*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_TYPESETTING = re.compile(r"\\[!,]|\\(?=\$)|\{(?=,\})|(?<=\{,)\}")  # as in \$70{,}000
_FORMULA = re.compile(r"\\(?:[dt]?frac|sqrt|pi)|\d(?:/\d|\^(?!\{?\\circ))")  # its first number is not its value
_ENDS_IN_FORMULA = re.compile(r"(?:\d[/^]|\}\{|\\sqrt)\{?\d+\D*$")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def numeric_answer(completions: list[Completion], **columns: Any) -> list[float]:
    """1 if the number after #### or in \\boxed{}, or else the last number, equals the row's answer."""
    scores = []
    for completion, wanted in zip(completions, map(_wanted_number, _rows(columns)), strict=True):
        marked = _marked(text := _TYPESETTING.sub("", _answer_of(completion)).replace("\u2212", "-"))
        given = _NUMBER.findall(marked)[:1] or _NUMBER.findall(text)[-1:]
        is_formula = _FORMULA.search(marked) if marked else _ENDS_IN_FORMULA.search(text)
        scores.append(float(bool(given) and not is_formula and _value(given[0]) == wanted))
    return scores


def exact_match(completions: list[Completion], **columns: Any) -> list[float]:
    """1 if the answer equals the row's, or one of its list, apart from white space at the ends."""
    pairs = zip(completions, map(_wanted_texts, _rows(columns)), strict=True)
    return [float(_answer_of(completion).strip() in answers) for completion, answers in pairs]


def matches_format(pattern: str, completions: list[Completion]) -> list[float]:
    return [float(bool(re.search(pattern, _last_turn(completion), re.DOTALL))) for completion in completions]


def _last_turn(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _answer_of(completion: Completion) -> str:
    return _last_turn(completion).rpartition("</think>")[2].partition("<think>")[0]  # which was cut short


def _marked(text: str) -> str:
    return "".join(["", *map("".join, _MARKED.findall(text))][-1:])


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def check_row(rewards: Collection[str], row: Row) -> None:
    """As a row is read, so that the message can name it, and `data.skip_bad_rows` applies."""
    if "numeric_answer" in rewards:
        _wanted_number(row)
    if "exact_match" in rewards:
        _wanted_texts(row)


def _rows(columns: dict[str, Any]) -> list[Row]:
    names = [name for name in _ANSWER_COLUMNS if name in columns]
    return [{name: columns[name][at] for name in names} for at in range(len(columns["prompts"]))]


def _wanted(row: Row) -> Any:
    nested = structured(row.get("reward_model"), "reward_model")  # as verl stores it
    row = row | {"reward_model": nested.get("ground_truth") if isinstance(nested, dict) else None}
    if (answer := next((row[name] for name in _ANSWER_COLUMNS if row.get(name) is not None), None)) is None:
        raise RowError(
            "rl.rewards needs an answer, ground_truth, reward_model.ground_truth or solution, and finds none"
        )
    return answer


def _wanted_texts(row: Row) -> list[str]:
    answers = answer if isinstance(answer := _wanted(row), list) else [answer]
    if not answers or any(isinstance(x, list | dict) for x in answers):
        raise RowError(f"exact_match needs an answer that is text, or a list of texts, not {brief(answer)}")
    return [str(x).strip() for x in answers]


def _wanted_number(row: Row) -> Decimal:
    number = (_marked(answer := str(_wanted(row))) or answer).strip()
    if not re.fullmatch(_NUMBER.pattern + r"(?:[eE][+-]?\d{1,3})?", number, re.ASCII):
        raise RowError(f"numeric_answer needs an answer that is a number, or has one after ####, not {brief(answer)}")
    return _value(number)


def calculator(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        a: The first number.
        operation: What to do with them.
        b: The second number.
    """
    return f"{_OPERATORS[operation](Decimal(str(a)), Decimal(str(b))).normalize():f}"
