"""Setting a job up and training it: the loop, its sources of steps, objectives, the optimizer, and metrics."""

import importlib
from typing import TYPE_CHECKING, Any

from isotrain.training.job import Job, set_up
from isotrain.training.loader import DataLoader, StepBatch, StepSource
from isotrain.training.loop import fit, forward_backward, start, train_step
from isotrain.training.metrics import Metric
from isotrain.training.objectives import Objective, Result, language_model, sum_by_sequence, token_loss

if TYPE_CHECKING:
    from isotrain.training.options.objectives import bradley_terry, distill, dpo

__all__ = [
    "DataLoader",
    "Job",
    "Metric",
    "Objective",
    "Result",
    "StepBatch",
    "StepSource",
    "bradley_terry",
    "distill",
    "dpo",
    "fit",
    "forward_backward",
    "language_model",
    "set_up",
    "start",
    "sum_by_sequence",
    "token_loss",
    "train_step",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.options.objectives"), name)
