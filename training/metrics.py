import math


class Means:
    """Means by name, kept as sums and counts so that those of several ranks or steps can be added."""

    def __init__(self) -> None:
        self.parts: dict[str, tuple[float, float]] = {}

    def add(self, name: str, total: float, count: float = 1) -> None:
        before = self.parts.get(name, (0.0, 0.0))
        self.parts[name] = (before[0] + total, before[1] + count)

    def __add__(self, other: "Means") -> "Means":
        both = Means()
        for name, part in [*self.parts.items(), *other.parts.items()]:
            both.add(name, *part)
        return both

    def values(self) -> dict[str, float]:
        return {name: float(total / count) if count else math.nan for name, (total, count) in self.parts.items()}
