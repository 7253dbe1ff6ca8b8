"""Gathers a recipe's mistakes, so that the user hears of them all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from isotrain.configs.errors import UserError

_MOST_SHOWN = 30


class SeveralMistakes(UserError):
    """Lists mistakes, each on a line of its own."""

    def __init__(self, errors: list[UserError]) -> None:
        lines = [f"There are {len(errors)} mistakes to mend:"]
        lines += [f"  - {error}" for error in errors[:_MOST_SHOWN]]
        if len(errors) > _MOST_SHOWN:
            lines.append(f"  - and {len(errors) - _MOST_SHOWN} more.")
        super().__init__("\n".join(lines))
        self.errors = errors


class Mistakes:
    """Collects errors without stopping. As a context manager, it raises them at the end of its block."""

    def __init__(self) -> None:
        self._by_message: dict[str, UserError] = {}

    @property
    def errors(self) -> list[UserError]:
        return list(self._by_message.values())

    def add(self, error: UserError) -> None:
        if isinstance(error, SeveralMistakes):
            for part in error.errors:
                self.add(part)
        else:
            self._by_message.setdefault(str(error), error)

    def require(self, condition: object, message: str) -> None:
        """Notes `message` unless `condition` holds."""
        if not condition:
            self.add(UserError(message))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Notes a `UserError` that ends the block, and goes on after it."""
        try:
            yield
        except UserError as error:
            self.add(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: Any) -> None:
        if isinstance(error, UserError):
            self.add(error)
        elif error is not None:
            return
        errors = self.errors
        if len(errors) > 1:
            raise SeveralMistakes(errors) from None
        if errors:
            raise errors[0]
