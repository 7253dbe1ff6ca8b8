"""A run's folder, and what goes into it: checkpoints, the decision where to resume, and the export."""

from isotrain.checkpoint.assets import stop_ids_of
from isotrain.checkpoint.run import Run
from isotrain.configs.aliases import moved_module

__all__ = ["Run", "stop_ids_of"]

moved_module("isotrain.checkpoint.weights", "isotrain.modeling.weights")
