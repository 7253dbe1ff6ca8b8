"""Holds the schema of a recipe, its loader, and the errors and logs that every folder uses. It needs no torch."""

from isotrain.common.errors import UserError
from isotrain.configs.keys import key
from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config, DistillConfig, DPOConfig, RewardConfig, RLConfig

__all__ = ["Config", "DPOConfig", "DistillConfig", "RLConfig", "RewardConfig", "UserError", "key", "load_config"]
