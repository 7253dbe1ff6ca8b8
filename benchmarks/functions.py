"""The reward and the tool that the benchmarks name."""

from typing import Any


def by_place(completions: list[Any], **columns: Any) -> list[float]:
    """No group is flat and no advantage is zero, so an update can skip nothing."""
    return [float(place % 2) for place in range(len(completions))]


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b
