from isotrain.training.objectives.language_modeling import Objective, Result, language_model

__all__ = ["Objective", "Result", "language_model"]
