"""The loop, its sources of steps, objectives, the optimizer and its schedule, and metrics."""

from isotrain.configs.aliases import moved_module

moved_module("isotrain.training.preference", "isotrain.training.objectives.preference")
