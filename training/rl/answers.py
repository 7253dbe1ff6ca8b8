"""Finds the final answer in a text, and the number that it is. A formula or a choice of numbers is no number."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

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
