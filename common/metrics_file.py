"""Writes and reads the lines of a run's metrics.jsonl, and reads its run.json."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.common.errors import UserError, reason, refuse_url

Line = dict[str, Any]

FINGERPRINT = "weights_fingerprint"  # the one metric that is text
TRIAL = "ISOTRAIN_TRIAL"  # the variable in which `isotrain regress` asks a job for its first steps
CHECKSUM = "tokens_checksum"


def to_json(line: Line) -> str:
    """Returns the text of a line. JSON has no NaN or infinity, so they are written as null."""
    unwritable = [name for name, value in line.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(line | dict.fromkeys(unwritable), default=str)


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


def read_record(folder: Path) -> dict[str, Any]:
    """Returns the content of a run's run.json, or nothing if it can't be read."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "run.json").read_bytes()))
    return {}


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
