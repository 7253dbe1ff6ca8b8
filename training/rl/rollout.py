"""Defines a rollout, which is what sampling makes, and the interface of an engine that samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from isotrain.data.batch import IGNORED, Ints
from isotrain.data.rows.formats import Message


class PromptRow(NamedTuple):
    """A prompt as its text or messages, with the rest of its row."""

    content: str | list[Message]
    columns: dict[str, Any]
    template_kwargs: dict[str, Any]  # the row's own variables for the chat template
    tools: list[dict[str, Any]]  # those that the model is shown


class Token(NamedTuple):
    """A token of a completion, which the policy sampled or a tool returned."""

    id: int
    logprob: float | None = None  # None for a tool's tokens, which are attended to and never learned
    entropy: float = 0.0


@dataclass(eq=False)
class Rollout:
    """One completion of a prompt. `tokens` only grows, and its ids, labels and log-probabilities all come from that."""

    prompt: Ints
    limit: int  # the most that `tokens` may hold, a tool's included
    seed: int
    row: PromptRow = field(default_factory=lambda: PromptRow([], {}, {}, []))
    lane: int = 0  # its group's place in the step
    member: int = 0  # its place in the group
    environment: Any = None  # its own object of `rl.environment`, from before sampling until it is scored

    tokens: list[Token] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the completion as text, for rewards; never tokenised again
    is_cut: bool = False  # a limit ended it, not the model
    is_truncated: bool = False  # it ran out of tokens in the middle of a turn
    calls: int = 0  # how many tool calls were run
    failures: int = 0  # how many of those failed

    reward: float = math.nan  # which stands for no score
    advantage: float = 0.0
    notes: dict[str, Any] = field(default_factory=dict)  # for completions.jsonl

    @property
    def room(self) -> int:
        """Returns how many more tokens fit."""
        return self.limit - len(self.tokens)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def labels(self) -> list[int]:
        return [IGNORED if token.logprob is None else token.id for token in self.tokens]

    @property
    def logprobs(self) -> list[float]:
        """Returns the log-probabilities of the sampled tokens, leaving out a tool's."""
        return [token.logprob for token in self.tokens if token.logprob is not None]

    @property
    def completion(self) -> str | list[Message]:
        """Returns what rewards get: text after plain text, and messages in a chat."""
        return self.messages[0]["content"] if isinstance(self.row.content, str) else self.messages

    def after(self, count: int) -> list[int]:
        """Returns the ids of the prompt and the completion together, without the first `count`."""
        skipped_tokens = max(0, count - len(self.prompt))
        return [*self.prompt[count:].tolist(), *(token.id for token in self.tokens[skipped_tokens:])]


# Given rollouts that have just ended a turn, it adds any tool results, and returns those that get another turn.
Respond = Callable[[list[Rollout]], list[Rollout]]


class Engine(Protocol):
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        """Extends rollouts with the policy's current weights, each turn to a stop token or the rollout's limit.

        A group shares its prompt, and groups may differ in size. Every rank calls this, even with no groups.
        """
