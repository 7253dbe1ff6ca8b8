"""`train.optimizer.lr_decay_style` as a function of the user's."""

import functools
import math

from isotrain.common.errors import UserError
from isotrain.common.options.named_code import Function, describe, load_function

_KEY = "train.optimizer.lr_decay_style"


@functools.cache
def load_schedule(entry: str) -> Function:
    return load_function(_KEY, entry)


def factor_at(entry: str, progress: float) -> float:
    """Returns the function's factor of the peak rate."""
    function = load_schedule(entry)
    try:
        factor = float(function(progress))
    except Exception as error:
        raise UserError(f"{_KEY}: {entry} gave no number for the progress {progress:g}: {describe(error)}.") from None
    if not 0 <= factor < math.inf:
        raise UserError(
            f"{_KEY}: {entry} gave {factor} for the progress {progress:g}. A factor is 0 or more, and finite."
        )
    return factor
