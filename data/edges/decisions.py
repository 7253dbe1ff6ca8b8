"""What a run has decided about its data, and how far earlier recipes got in each source. Checkpoints store this."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

LaneState = dict[str, Any]  # a lane's snapshot as JSON


@dataclass
class Stage:
    """What the lanes of an earlier recipe learned of a source: the rows before their cursors, less the waiting ones.

    Each of those is a reader, a lane, the four numbers of a window's place, and a row's number in the lane's share.
    """

    lanes: int
    cursors: list[list[int]] = field(default_factory=list)
    waiting: list[list[int]] = field(default_factory=list)


@dataclass
class SourceState:
    """Fixes the order of a source's rows, whatever the batch and the other sources are."""

    fingerprint: str
    seed: int | None  # None keeps the files' own order
    readers: int = 1
    merged_bytes: int = 0  # how large small row groups may grow by joining
    smooths: bool = False  # whether the rows of a block of compressed text are spread over its bytes
    eval_fraction: float = 0.0  # the share that has never been trained on
    stages: list[Stage] = field(default_factory=list)


@dataclass
class Decisions:
    sources: list[SourceState] = field(default_factory=list)  # the recipe's, and then those that only earlier ones had
    holds_out_prompts: bool = True  # or else whole rows
    zero_label: str = ""  # whether a label of 0 beside a prompt and a completion is "bad" or a "class", if known
    added_tokens: list[str] = field(default_factory=list)  # for the chat template

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sources = []
        for source in stored.get("sources", []):
            sources.append(SourceState(**source | {"stages": [Stage(**stage) for stage in source["stages"]]}))
        return replace(cls(**stored), sources=sources)


def readers_of(lane: int, lanes: int, readers: int) -> range:
    """Returns the readers that give rows to a lane.

    The lanes lie side by side on a line, and so do the readers. A reader's rows go to the lanes that it overlaps, in
    proportion, so neither number has to divide the other.
    """
    return range(lane * readers // lanes, ((lane + 1) * readers - 1) // lanes + 1)


def lane_of(reader: int, turn: int, lanes: int, readers: int) -> int:
    """Returns the lane that gets a reader's row number `turn`, counted over all its windows."""
    return (reader * lanes + turn * readers % lanes) // readers
