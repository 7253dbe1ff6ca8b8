"""Objectives. Each is a function from the model and a micro-batch to a `Result`."""

from isotrain.training.objectives.language_modeling import distill, language_model, token_loss
from isotrain.training.objectives.preference import bradley_terry, dpo
from isotrain.training.objectives.result import Objective, Result, sum_by_sequence

__all__ = ["Objective", "Result", "bradley_terry", "distill", "dpo", "language_model", "sum_by_sequence", "token_loss"]
