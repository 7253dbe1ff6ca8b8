"""Reinforcement learning: sampling, tools, rewards, and the objective that learns from them."""

from isotrain.training.rl.collector import RolloutCollector
from isotrain.training.rl.objectives import policy_gradient
from isotrain.training.rl.prompts import prompt_encoder
from isotrain.training.rl.rewards import Rewards
from isotrain.training.rl.sampler import Sampler
from isotrain.training.rl.tools import Tools
from isotrain.training.rl.turns import Turns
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
