"""The rewards and tools that need no file of the user's."""

import json
import operator
import re
from decimal import Decimal
from typing import Any, Literal

from isotrain.configs.errors import brief
from isotrain.data.messages import Message

Completion = str | list[Message]

_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "solution")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII)
_MARKED = re.compile(r"####[ \t]*(-?\$?\.?\d.*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_TYPESETTING = re.compile(r"\\[!,]|\\(?=\$)|\{(?=,\})|(?<=\{,)\}")  # as in \$70{,}000
_FRACTION = re.compile(r"\\[dt]?frac|\d/\d")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def numeric_answer(completions: list[Completion], **columns: Any) -> list[float]:
    """1 if the number after #### or in \\boxed{}, or else the last number, equals the row's answer."""
    scores = []
    for completion, answer in zip(completions, _answers(columns), strict=True):
        if not _NUMBER.fullmatch(wanted := (_marked(answer) or answer).strip()):
            raise ValueError(f"the row's answer, {brief(answer)}, is not a number and has none after ####")
        marked = _marked(text := _TYPESETTING.sub("", _answer_of(completion)))
        given = _NUMBER.findall(marked)[:1] or _NUMBER.findall(text)[-1:]
        scores.append(float(bool(given) and not _FRACTION.search(marked) and _value(given[0]) == _value(wanted)))
    return scores


def exact_match(completions: list[Completion], **columns: Any) -> list[float]:
    """1 if the answer equals the row's, apart from white space at the ends."""
    pairs = zip(completions, _answers(columns), strict=True)
    return [float(_answer_of(completion).strip() == answer.strip()) for completion, answer in pairs]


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


def _answers(columns: dict[str, Any]) -> list[str]:
    answers = []
    for number in range(len(columns["prompts"])):
        values = {name: columns[name][number] for name in _ANSWER_COLUMNS if name in columns}
        if nested := values.get("reward_model"):  # as verl stores it
            values["reward_model"] = (json.loads(nested) if isinstance(nested, str) else nested).get("ground_truth")
        if (answer := next((value for value in values.values() if value is not None), None)) is None:
            raise ValueError("a row has no answer, ground_truth, reward_model.ground_truth or solution to compare with")
        answers.append(f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer))
    return answers


def calculator(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        a: The first number.
        operation: What to do with them.
        b: The second number.
    """
    return f"{_OPERATORS[operation](Decimal(str(a)), Decimal(str(b))).normalize():f}"
