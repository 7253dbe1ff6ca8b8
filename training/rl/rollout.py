"""Defines a rollout, which is what sampling makes, and the interface of an engine that samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from isotrain.data.batch import IGNORED, Ints
from isotrain.data.rows.messages import Message


class Token(NamedTuple):
    """A token of a completion, which the policy sampled or a tool returned."""

    id: int
    logprob: float | None = None  # None for a tool's tokens, which are attended to and never learned
    entropy: float = 0.0


class Call(NamedTuple):
    """A call to a tool, as the model wrote it."""

    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it could not be read


@dataclass(eq=False)
class Rollout:
    """Holds one completion of a prompt.

    `tokens` only grows, and the ids, the labels and the log-probabilities are all read from it.
    """

    prompt: Ints
    limit: int  # the most that `tokens` may hold, a tool's included
    seed: int
    tokens: list[Token] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the completion as text, for rewards; never tokenised again
    is_cut: bool = False  # a limit ended it, not the model
    calls: int = 0  # how many tool calls were run
    failures: int = 0  # how many of those failed
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own, with which results are rendered
    is_chat: bool = True  # or else the prompt is plain text
    is_truncated: bool = False  # it ran out of tokens in the middle of a turn
    environment: Any = None  # its own object of `rl.environment`, from before sampling until it is scored

    @property
    def room(self) -> int:
        """Returns how many more tokens fit."""
        return self.limit - len(self.tokens)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def labels(self) -> list[int]:
        """Returns the ids, with `IGNORED` in place of a tool's tokens."""
        return [IGNORED if token.logprob is None else token.id for token in self.tokens]

    @property
    def logprobs(self) -> list[float]:
        """Returns the log-probabilities of the sampled tokens, leaving out a tool's."""
        return [token.logprob for token in self.tokens if token.logprob is not None]

    def after(self, count: int) -> list[int]:
        """Returns the ids of the prompt and the completion together, without the first `count`."""
        prompt_ids: list[int] = self.prompt[count:].tolist()
        skipped_tokens = max(0, count - len(self.prompt))
        return prompt_ids + [token.id for token in self.tokens[skipped_tokens:]]


# Given rollouts that have just ended a turn, it adds any tool results, and returns those that get another turn.
Respond = Callable[[list[Rollout]], list[Rollout]]


class Engine(Protocol):
    """An engine samples completions from the policy."""

    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        """Extends rollouts with the policy's current weights, each turn to a stop token or the rollout's limit.

        A group shares its prompt, and groups may differ in size. Every rank calls this, even with no groups.
        """
