"""The built-in rewards and the built-in tool, which need no file of the user's, and how they find a final answer."""

import functools
import json
import logging
import operator
import re
import sys
import weakref
from collections.abc import Callable, Collection
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, Literal, NamedTuple

from isotrain.common.errors import RowError, UserError, brief, import_extra
from isotrain.data.rows.formats import Message, structured

log = logging.getLogger(__name__)

_MARK = re.compile(
    r"####[ \t]*(?!\d+[.)] +\S)(?P<line>-?\$?(?:\.?\d|\\[a-z]+\{).*)"  # a numbered Markdown heading is no answer
    r"|\\boxed\s*\{"
)
# What only sets a number in type, as in \$70{,}000 or \left(.
_TYPESETTING = re.compile(r"(?<=,)\\! |\\[!,]|\\(?=[$%])|\{(?=,\})|(?<=\{,)\}|\\(?:displaystyle|left|right)\b")
_SPACE = re.compile(r"\\[;: ]|\\q?quad\b|~")
_STYLED = re.compile(r"\\(?:text\w*|math\w\w|mbox|boldsymbol)\s*\{([^{}]*)\}")
_UNIT_POWER = re.compile(r"\^\{?\\circ\}?|\\degree|(?:(?<=[a-z]{2})|(?<= m)) ?\^\{?[23]\}?(?!\d)")

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"  # 1,000 or 1000, or nothing, as in .5
_QUANTITY = re.compile(
    r"(?P<minus>(?<![\w)])-)?"  # unless it is a subtraction or a hyphen
    r"\$?(?:"
    r"(?:(?P<whole>\d+) ?)?\\[dt]?frac ?(?P<top>\{-?[\d.]*\d\}|\d)(?P<bottom>\{-?[\d.]*\d\}|\d)"
    rf"|(?P<decimal>{_DECIMAL}(?:[eE][+-]?\d{{1,3}}(?!\d))?)(?:/(?P<divisor>\d+)(?!\.?\d))?"
    r")",
    re.ASCII,
)
# A number is part of a formula, or one of several, if text like this stands just before or after it.
_OPERATOR = r"(?:[-+*/^\u00d7\u00f7]|\\(?:times|cdot|div|pm))"
_BEFORE_A_PART = re.compile(
    rf"(?:(?:[\d)}}]|(?<![A-Za-z])[A-Za-z]) ?{_OPERATOR} ?[({{]?"
    r"|[\^_]\{?|\}\{|\\(?:sqrt|[dt]?frac|log|ln|sin|cos|tan|pm) ?[({]?|\u221a"
    r"|(?:[<>!]=|[<\u2264\u2265\u2260]|[^-=]>|\\(?:[lgn]eq?|[lg]t)) ?"
    r"|\d\S* (?:or|to) (?:[a-z] ?= ?)?|\bnot )$"
)
_AFTER_A_PART = re.compile(
    rf" ?{_OPERATOR} ?(?:[\d(\\]|[A-Za-z]\b)|\^| ?\\(?![)\]])|(?![mgsLh]\b)[A-Za-z\u03c0]\b|\([\dA-Za-z]"
)
_CHOICE = re.compile(r"\b(?:or|and|to)\b|[,;] ")

Completion = str | list[Message]
Row = dict[str, Any]

BUILT_IN = ("numeric_answer", "math_answer", "exact_match", "format")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

MATH_SECONDS = 5.0  # for one comparison
_WORKER = Path(__file__).with_name("math_worker.py")


class Marked(NamedTuple):
    """An answer that is marked as one."""

    text: str
    is_boxed: bool  # or else it follows ####, and a sentence may go on after it


def marked_answer(text: str) -> Marked | None:
    """Returns the last answer that follows #### or stands in \\boxed{}."""
    for match in reversed(list(_MARK.finditer(text))):
        if match["line"] and "\\boxed" in match["line"]:
            return marked_answer(match["line"])
        if match["line"]:
            return Marked(match["line"], is_boxed=False)
        boxed = _up_to_closing_brace(text, match.end())
        if boxed.strip():
            return Marked(boxed, is_boxed=True)
    return None


def final_number(text: str) -> Fraction | None:
    """Returns the marked answer, or else the last number, if that is a number by itself."""
    marked = marked_answer(text.replace("\N{MINUS SIGN}", "-"))
    if marked:
        return _marked_number(marked)
    text = _without_typesetting(text)
    quantities = list(_QUANTITY.finditer(text))
    if not quantities or _is_part(quantities[-1]):
        return None
    return _value(quantities[-1])


def stated_number(answer: str) -> Fraction | None:
    """Returns the number that a row's answer is, or marks as its result."""
    marked = marked_answer(answer.replace("\N{MINUS SIGN}", "-"))
    text = _without_typesetting(marked.text if marked else answer)
    if "=" in text and not re.fullmatch(r"[\w$ ]+=[^=]*", text):  # the answer is the equation, as x + y = 0 may be
        return None
    return _only_number(text)


def _up_to_closing_brace(text: str, start: int) -> str:
    """Returns the text inside a brace that has just been opened. If it never closes, that is all the rest."""
    depth = 1
    for match in re.finditer(r"\\[{}\\]|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[start : start + match.start()]
    return text[start:]


def _without_typesetting(text: str) -> str:
    text = _TYPESETTING.sub("", text.replace("\N{MINUS SIGN}", "-"))
    text = _STYLED.sub(r" \1 ", _SPACE.sub(" ", text))
    return re.sub(" +", " ", _UNIT_POWER.sub("", text)).strip()


def _marked_number(marked: Marked) -> Fraction | None:
    text = _without_typesetting(marked.text)
    first = _QUANTITY.match(text)
    if first and not marked.is_boxed and not _is_part(first):  # as in "18 dollars in 2 days", but not "18 or 19"
        rest = text[first.end() :]
        if not re.match(r"[,;]? ?(?:or |and |to )?[-$]*\d| ?=", rest) and not re.search(r"\bor\b\D{1,20}\d", rest):
            return _value(first)
    return _only_number(text)


def _only_number(text: str) -> Fraction | None:
    """Reads a number with words or units around it. Of an equation, it reads the last side."""
    *sides, last_side = re.split(r"(?<![<>!])=|\\approx|\u2248", text)
    if any(_CHOICE.search(side) for side in sides):  # as in "x=7 or x=8"
        return None
    quantities = list(_QUANTITY.finditer(last_side))
    if len(quantities) != 1 or _is_part(quantities[0]):
        return None
    around = last_side[: quantities[0].start()] + " " + last_side[quantities[0].end() :]
    around = re.sub(r"\\[()]|\([A-E]\)|(?<=[a-z])[-/](?=[a-z])", "", around)  # also a choice's letter, and km/h
    has_symbols = re.search(r"[-+*/^_!|<>\\\[\]\u221a\u03c0]|(?<![.\w])(?![amgsLh]\b)[A-Za-z]\b(?!\.\w)", around)
    return None if has_symbols else _value(quantities[0])


def _is_part(quantity: re.Match[str]) -> bool:
    before = quantity.string[max(0, quantity.start() - 40) : quantity.start()]
    return bool(_BEFORE_A_PART.search(before) or _AFTER_A_PART.match(quantity.string, quantity.end()))


def _value(quantity: re.Match[str]) -> Fraction | None:
    def read(name: str, default: int) -> Fraction:
        return Fraction(Decimal(re.sub("[{},]", "", quantity[name] or str(default))))

    try:
        if quantity["decimal"]:
            value = read("decimal", 0) / read("divisor", 1)
        else:
            value = read("whole", 0) + read("top", 0) / read("bottom", 1)
    except ArithmeticError:  # a division by zero, or several decimal points
        return None
    return -value if quantity["minus"] else value


def built_in_reward(name: str, format_pattern: str) -> Callable[[Completion, Row], bool]:
    """Returns the function that says whether a completion of a row earns one of the rewards in `BUILT_IN`."""
    if name == "numeric_answer":
        return lambda completion, row: final_number(_answered_text(completion)) == _expected_number(row)
    if name == "exact_match":
        return lambda completion, row: _answered_text(completion).strip() in _expected_texts(row)
    if name == "format":
        return lambda completion, row: bool(re.search(format_pattern, _last_turn(completion), re.DOTALL))
    return MathAnswer()


class MathAnswer:
    """Says whether the final answer equals the row's as mathematics. One that takes too long to tell doesn't.

    A formula such as 9^{9^{9^9}} would never end, so the comparing is left to a process that ends when it is late.
    """

    def __init__(self) -> None:
        import_extra("math_verify", "The math_answer reward", "math-verify")
        self.are_equal = functools.lru_cache(self._ask_worker)  # a group often gives one answer many times
        self._start()

    def __call__(self, completion: Completion, row: Row) -> bool:
        expected, text = _expected_formula(row), _answered_text(completion)
        number = final_number(text)
        if number is not None and number == stated_number(expected):
            return True
        given, result = marked_answer(text), marked_answer(expected)  # the row may hold a whole solution
        return given is not None and self.are_equal(result.text if result else expected, given.text)

    def _ask_worker(self, expected: str, given: str) -> bool:
        assert self.worker.stdin and self.worker.stdout
        print(json.dumps([expected, given, MATH_SECONDS]), file=self.worker.stdin, flush=True)
        reply = self.worker.stdout.readline()
        if not reply:
            log.warning(f"math_answer gave up on an answer, after at most {MATH_SECONDS:g} seconds, and scored it 0.")
            self.worker.communicate()
            self._start()
        return reply == "True\n"

    def _start(self) -> None:
        command = [sys.executable, "-P", str(_WORKER)]  # with -P, the files beside it can't hide Python's own modules
        self.worker = Popen(command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True)
        weakref.finalize(self, self.worker.kill)
        if not self.worker.stdout or self.worker.stdout.readline() != "ready\n":
            raise UserError("The math_answer reward failed to start Math-Verify: run `pip install -U math-verify`.")


def check_row(rewards: Collection[str], row: Row) -> None:
    """Raises a `RowError` if the row has no answer that these rewards can use.

    It is called as the row is read, so that the message can name the row, and `data.skip_bad_rows` applies.
    """
    if "numeric_answer" in rewards:
        _expected_number(row)
    if "exact_match" in rewards:
        _expected_texts(row)
    if "math_answer" in rewards:
        _expected_formula(row)


def _last_turn(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    message = completion[-1]
    if message.get("reasoning_content"):  # so that one pattern serves every model
        return f"<think>{message['reasoning_content']}</think>{message['content']}"
    return str(message["content"])


def _answered_text(completion: Completion) -> str:
    """Returns the last turn without its reasoning, even if that was cut short before its closing tag."""
    after_reasoning = _last_turn(completion).rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def _expected_answer(row: Row) -> Any:
    nested = structured(row.get("reward_model"), "reward_model")  # as verl stores the answer
    nested_answer = nested.get("ground_truth") if isinstance(nested, dict) else None
    for answer in (row.get("answer"), row.get("ground_truth"), nested_answer, row.get("solution")):
        if answer is not None:
            return answer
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


def _expected_formula(row: Row) -> str:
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
