"""The metrics of a run: the lines of metrics.jsonl, and which way each metric is better."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.common.errors import UserError, brief, reason, refuse_url

Line = dict[str, Any]

FINGERPRINT = "weights_fingerprint"  # the one metric that is text

# The last word of a metric's name says which way is better.
_LOWER_IS_BETTER = ("loss", "kl", "perplexity")
_HIGHER_IS_BETTER = ("accuracy", "reward", "margin")


def to_json(line: Line) -> str:
    """Returns the text of a line. JSON has no NaN or infinity, so they are written as null."""
    finite = dict(line)
    for name, value in line.items():
        if isinstance(value, float) and not math.isfinite(value):
            finite[name] = None
    return json.dumps(finite, default=str)


def is_evaluated(line: Line) -> bool:
    return any(name.startswith("eval_") for name in line)


class MovingAverage:
    """An exponential moving average, corrected for its start. At each step the past keeps the share `weight`."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.total = 0.0
        self.count = 0.0

    def add(self, value: float) -> float:
        """Returns the average so far. A value that isn't finite is returned as it is, and changes nothing."""
        if not math.isfinite(value):
            return value
        self.total = self.weight * self.total + value
        self.count = self.weight * self.count + 1
        return self.total / self.count


def read_metrics(run: Path) -> list[Line]:
    return list(iter_metrics(run))


def iter_metrics(run: Path) -> Iterator[Line]:
    """Yields the lines in a run's folder, or in the file itself. A last line that a crash cut short is left out."""
    refuse_url(run, "A run's folder")
    path = run / "metrics.jsonl" if run.is_dir() else run
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                if text.strip(" \n\0") and (text.endswith("\n") or text.rstrip().endswith("}")):
                    yield _parse(text, f"{path}, line {number}")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read {path}: {reason(error)}. Name a run's folder.") from None


def _parse(text: str, place: str) -> Line:
    with suppress(ValueError, KeyError, TypeError):
        line: Line = json.loads(text)
        if isinstance(line["step"], int):
            return line
    raise UserError(f"{place}: not a line of metrics. Mend or remove it.")


class Goal(NamedTuple):
    """A metric of the evaluation, to be minimised or maximised."""

    metric: str
    maximises: bool

    def prefers(self, value: float, other: float) -> bool:
        if self.maximises:
            return value > other
        return value < other


def parse_goal(text: str) -> Goal:
    """Reads `METRIC`, `min:METRIC` or `max:METRIC`."""
    match = re.fullmatch(r"(?:(min|max):)?(eval_.+)", text)
    if not match:
        raise UserError(
            f"train.checkpoint.keep_best takes a metric of the evaluation, such as eval_loss, not {brief(text)}."
        )
    direction, metric = match.groups()
    if direction:
        return Goal(metric, maximises=direction == "max")

    without_set = metric.partition("/")[0]
    last_word = without_set.rpartition("_")[2]
    if last_word in _HIGHER_IS_BETTER or without_set.startswith("eval_reward_"):  # as one of RL's rewards is named
        return Goal(metric, maximises=True)
    if last_word in _LOWER_IS_BETTER or without_set == "eval_cross_entropy":
        return Goal(metric, maximises=False)
    raise UserError(
        f"train.checkpoint.keep_best: is a lower or a higher {metric} better? Write min:{metric} or max:{metric}."
    )
