"""Rewards and tools, as a user would write them. Tests name them by file."""

import asyncio
import sys
import time
from typing import Any


def low_ids(completion_ids, log_extra, **kwargs):
    """The share of tokens from the lower half of the vocabulary. It puts the ids in completions.jsonl too."""
    log_extra("ids", completion_ids)
    return [sum(token < 256 for token in ids) / len(ids) for ids in completion_ids]


def uneven(completion_ids, kind, **kwargs):
    """By the row: a group that varies, one that is flat, or one with completions that have no score."""
    scores = {
        "varied": lambda ids: sum(ids) % 7 / 3,
        "flat": lambda ids: 0.35,
        "holes": lambda ids: None if ids[0] % 3 == 0 else float(ids[0] % 5),
    }
    return [scores[name](ids) for name, ids in zip(kind, completion_ids, strict=True)]


async def first_is_even(completion_ids, kind, log_extra, **kwargs):
    log_extra("ids", completion_ids)
    return [float(ids[0] % 2) if name == "varied" else None for name, ids in zip(kind, completion_ids, strict=True)]


def blind(completion_ids, log_extra):
    """Scores nothing, and only puts the ids in completions.jsonl."""
    log_extra("ids", completion_ids)
    return [None] * len(completion_ids)


def constant(completions):
    return [0.35] * len(completions)


def witness(prompts, completions, trainer_state, log_extra, log_metric, **columns):
    """Writes down what it was given."""
    log_extra("given", [{"prompt": x, "completion": y} for x, y in zip(prompts, completions, strict=True)])
    log_extra("columns", [sorted(columns)] * len(prompts))
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [0.0] * len(prompts)


def fails_later(completions, trainer_state, kind, **kwargs):
    return [1 / (trainer_state.global_step < 2 or name != "holes") for name in kind]


async def exits(completions):
    sys.exit(3)


def too_few(completions, **kwargs):
    return [1.0]


def wordy(completions, **kwargs):
    return ["1"] * len(completions)


def needs_more(completions, label):
    return label


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def echo(text: str):
    return text


def note(text: str = "", count: int = 0, share: float = 0, is_on: bool = True, items: list[Any] | None = None):
    return "noted"


def stall(seconds: float):
    """Wait."""
    time.sleep(seconds)


async def doze(seconds: float):
    """Wait, and let others run."""
    await asyncio.sleep(seconds)
    return {"slept": seconds}


async def block(seconds: float):
    time.sleep(seconds)


def leave():
    sys.exit("gone")


def scale(by: int | float, values: list[int], options: dict | None = None):
    return [by * value for value in values]


def untyped(a):
    return a
