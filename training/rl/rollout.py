"""What sampling makes, and the interface of whatever samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from isotrain.data.batch import IGNORED, Ints
from isotrain.data.rows.messages import Message


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # None for a tool's tokens, which are attended to and never learned
    entropy: float = 0.0


@dataclass(eq=False)
class Rollout:
    """One completion. `tokens` only grows, and the ids, the mask and the log-probabilities are all read from it."""

    prompt: Ints
    limit: int  # on `tokens`, a tool's included
    seed: int
    tokens: list[Token] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the same as text, for rewards; never tokenised again
    is_cut: bool = False  # a cap ended it, not the model
    calls: int = 0
    failures: int = 0

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def labels(self) -> list[int]:
        return [IGNORED if token.logprob is None else token.id for token in self.tokens]

    @property
    def logprobs(self) -> list[float]:
        """Of the sampled tokens alone."""
        return [token.logprob for token in self.tokens if token.logprob is not None]

    def after(self, count: int) -> list[int]:
        """The ids that follow the first `count` of the prompt and the completion."""
        return [*self.prompt[count:].tolist(), *(x.id for x in self.tokens[max(0, count - len(self.prompt)) :])]


# Given rollouts that have just ended a turn, it adds any tool results, and returns those that get another turn.
Respond = Callable[[list[Rollout]], list[Rollout]]


class Engine(Protocol):
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        """Extend rollouts with the policy's current weights, each turn to a stop token or the rollout's limit.

        A group shares its prompt. Every rank calls this, with no groups if it has none.
        """
