"""Reinforcement learning: sampling, tools, rewards, and the objectives that learn from them."""

from isotrain.configs.aliases import moved_module

moved_module("isotrain.training.rl.explorer", "isotrain.training.rl.collector")
