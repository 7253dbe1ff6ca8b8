"""Reinforcement learning: sampling, tools, rewards, and the objective that learns from them."""

from isotrain.configs.aliases import moved_module
from isotrain.training.rl.collector import RolloutCollector, prompt_encoder
from isotrain.training.rl.objectives import policy_gradient
from isotrain.training.rl.rewards import Rewards
from isotrain.training.rl.sampler import Sampler
from isotrain.training.rl.tools import Tools, Turns
from isotrain.training.rl.vllm_engine import VLLMEngine

__all__ = [
    "Rewards",
    "RolloutCollector",
    "Sampler",
    "Tools",
    "Turns",
    "VLLMEngine",
    "policy_gradient",
    "prompt_encoder",
]

moved_module("isotrain.training.rl.explorer", "isotrain.training.rl.collector")
