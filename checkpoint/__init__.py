"""A run's folder, and what goes into it: checkpoints, the decision where to resume, and the export."""

from isotrain.checkpoint.edges.assets import stop_ids_of
from isotrain.checkpoint.edges.run import Run

__all__ = ["Run", "stop_ids_of"]
