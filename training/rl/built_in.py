"""The built-in rewards and the built-in tool, which need no file of the user's."""

import operator
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any, Literal

from isotrain.configs.errors import RowError, brief
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import Message, structured

Completion = str | list[Message]

_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "solution")  # the first that a row has is used
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?"  # a minus sign, unless it is a subtraction or a hyphen
    r"\$?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"  # 1,000 or 1000, or nothing, as in .5
    r"(?:\.\d+)?",
    re.ASCII,
)
_NUMBER_WITH_EXPONENT = re.compile(_NUMBER.pattern + r"(?:[eE][+-]?\d{1,3})?", re.ASCII)
_MARKED_ANSWER = re.compile(
    r"####[ \t]*(?!\d+[.)] +\S)(-?\$?\.?\d.*)"  # a numbered Markdown heading is no answer
    r"|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_TYPESETTING = re.compile(r"\\[!,]|\\(?=\$)|\{(?=,\})|(?<=\{,)\}")  # as in \$70{,}000
# The value of a formula, such as 1/2, is neither its first number nor its last.
_FORMULA = re.compile(r"\\(?:[dt]?frac|sqrt|pi)|\d(?:/\d|\^(?!\{?\\circ))")
_ENDS_IN_FORMULA = re.compile(r"(?:\d[/^]|\}\{|\\sqrt)\{?\d+\D*$")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def numeric_answer(completions: list[Completion], **columns: Any) -> list[float]:
    """Scores 1 if the number after #### or in \\boxed{}, or else the last number, equals the row's answer."""
    scores = []
    for completion, row in zip(completions, _answer_rows(columns), strict=True):
        expected = _expected_number(row)
        scores.append(float(_answered_number(completion) == expected))
    return scores


def exact_match(completions: list[Completion], **columns: Any) -> list[float]:
    """Scores 1 if the answer equals the row's, or one of its list, apart from white space at the ends."""
    scores = []
    for completion, row in zip(completions, _answer_rows(columns), strict=True):
        expected = _expected_texts(row)
        scores.append(float(_answered_text(completion).strip() in expected))
    return scores


def matches_format(pattern: str, completions: list[Completion]) -> list[float]:
    """Scores 1 if the regular expression is found in the last turn, its reasoning included."""
    scores = []
    for completion in completions:
        match = re.search(pattern, _last_turn(completion), re.DOTALL)
        scores.append(float(match is not None))
    return scores


def check_row(rewards: Collection[str], row: Row) -> None:
    """Raises a `RowError` if the row has no answer that these rewards can use.

    It is called as the row is read, so that the message can name the row, and `data.skip_bad_rows` applies.
    """
    if "numeric_answer" in rewards:
        _expected_number(row)
    if "exact_match" in rewards:
        _expected_texts(row)


def _last_turn(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    return str(completion[-1]["content"])


def _answered_text(completion: Completion) -> str:
    """Returns the last turn without its reasoning, even if that was cut short before its closing tag."""
    after_reasoning = _last_turn(completion).rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def _answered_number(completion: Completion) -> Decimal | None:
    """Returns the number that the completion gives as its answer, or None if it gives a formula or no number."""
    text = _TYPESETTING.sub("", _answered_text(completion))
    text = text.replace("\N{MINUS SIGN}", "-")
    marked = _marked_answer(text)
    if marked:
        if _FORMULA.search(marked):
            return None
        first_number = _NUMBER.search(marked)
        if first_number:
            return _to_decimal(first_number[0])
    elif _ENDS_IN_FORMULA.search(text):
        return None
    numbers = _NUMBER.findall(text)
    if not numbers:
        return None
    return _to_decimal(numbers[-1])


def _marked_answer(text: str) -> str:
    """Returns the last answer that follows #### or stands in \\boxed{}, or "" if there is none."""
    matches: list[tuple[str, str]] = _MARKED_ANSWER.findall(text)
    if not matches:
        return ""
    after_hashes, in_box = matches[-1]
    return after_hashes or in_box


def _to_decimal(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def _answer_rows(columns: dict[str, Any]) -> list[Row]:
    """Turns the columns that may hold an answer into one row for each completion."""
    names = [name for name in _ANSWER_COLUMNS if name in columns]
    rows = []
    for index in range(len(columns["prompts"])):
        rows.append({name: columns[name][index] for name in names})
    return rows


def _expected_answer(row: Row) -> Any:
    # verl stores the answer one level down, as reward_model.ground_truth.
    nested = structured(row.get("reward_model"), "reward_model")
    ground_truth = None
    if isinstance(nested, dict):
        ground_truth = nested.get("ground_truth")
    row = row | {"reward_model": ground_truth}
    for name in _ANSWER_COLUMNS:
        if row.get(name) is not None:
            return row[name]
    raise RowError("rl.rewards needs an answer, ground_truth, reward_model.ground_truth or solution, and finds none")


def _expected_texts(row: Row) -> list[str]:
    answer = _expected_answer(row)
    texts = answer if isinstance(answer, list) else [answer]
    if not texts or any(isinstance(text, list | dict) for text in texts):
        raise RowError(f"exact_match needs an answer that is text, or a list of texts, not {brief(answer)}")
    return [str(text).strip() for text in texts]


def _expected_number(row: Row) -> Decimal:
    answer = str(_expected_answer(row))
    number = (_marked_answer(answer) or answer).strip()
    if not _NUMBER_WITH_EXPONENT.fullmatch(number):
        raise RowError(f"numeric_answer needs an answer that is a number, or has one after ####, not {brief(answer)}")
    return _to_decimal(number)


# The model reads this signature and docstring in its prompt, so rewording them changes a run's results.
def calculator(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Add, subtract, multiply or divide two numbers.

    Args:
        a: The first number.
        operation: What to do with them.
        b: The second number.
    """
    result = _OPERATORS[operation](Decimal(str(a)), Decimal(str(b)))
    return f"{result.normalize():f}"
