"""Setting a job up and training it: the loop, its sources of steps, objectives, the optimizer, and metrics."""

from isotrain.training.job import Job, fit, set_up
from isotrain.training.loader import DataLoader, StepBatch, StepSource
from isotrain.training.metrics import Metric
from isotrain.training.objectives import (
    Objective,
    Result,
    bradley_terry,
    distill,
    dpo,
    language_model,
    sum_by_sequence,
    token_loss,
)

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
    "language_model",
    "set_up",
    "sum_by_sequence",
    "token_loss",
]
