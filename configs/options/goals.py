"""Says which way a metric is better, for a run that keeps its best step or stops early."""

import re
from typing import NamedTuple

from isotrain.common.errors import UserError, brief

# The last word of a metric's name says which way is better.
_LOWER_IS_BETTER = ("loss", "kl", "perplexity")
_HIGHER_IS_BETTER = ("accuracy", "reward", "margin")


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
