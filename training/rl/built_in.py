"""The built-in rewards and the built-in tool, which need no file of the user's."""

import operator
import re
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from isotrain.configs.errors import RowError, brief
from isotrain.data.files.container import Row
from isotrain.data.rows.messages import Message, structured
from isotrain.training.rl.answers import final_number, stated_number

Completion = str | list[Message]

_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "solution")  # the first that a row has is used
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def numeric_answer(completions: list[Completion], **columns: Any) -> list[float]:
    """Scores 1 if the number after #### or in \\boxed{}, or else the last number, equals the row's answer."""
    scores = []
    for completion, row in zip(completions, answer_rows(columns), strict=True):
        expected = _expected_number(row)
        scores.append(float(final_number(answered_text(completion)) == expected))
    return scores


def exact_match(completions: list[Completion], **columns: Any) -> list[float]:
    """Scores 1 if the answer equals the row's, or one of its list, apart from white space at the ends."""
    scores = []
    for completion, row in zip(completions, answer_rows(columns), strict=True):
        expected = _expected_texts(row)
        scores.append(float(answered_text(completion).strip() in expected))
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
    if "math_answer" in rewards:
        expected_formula(row)


def _last_turn(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    message = completion[-1]
    if message.get("reasoning_content"):  # so that one pattern serves every model
        return f"<think>{message['reasoning_content']}</think>{message['content']}"
    return str(message["content"])


def answered_text(completion: Completion) -> str:
    """Returns the last turn without its reasoning, even if that was cut short before its closing tag."""
    after_reasoning = _last_turn(completion).rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def answer_rows(columns: dict[str, Any]) -> list[Row]:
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


def _expected_number(row: Row) -> Fraction:
    answer = str(_expected_answer(row))
    number = stated_number(answer)
    if number is None:
        raise RowError(
            f"numeric_answer needs an answer that is a number, or has one after ####, not {brief(answer)}. For "
            "formulas, name math_answer in its place"
        )
    return number


def expected_formula(row: Row) -> str:
    answer = _expected_answer(row)
    if isinstance(answer, list | dict) or not str(answer).strip():
        raise RowError(f"math_answer needs an answer that is a number or a formula, not {brief(answer)}")
    return str(answer)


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
