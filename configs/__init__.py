"""Holds the schema of a recipe, and its loader. It needs no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from isotrain.common.errors import UserError
from isotrain.configs.keys import key
from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config

if TYPE_CHECKING:
    from isotrain.configs.options.tasks import DistillConfig, DPOConfig, RewardConfig, RLConfig

__all__ = ["Config", "DPOConfig", "DistillConfig", "RLConfig", "RewardConfig", "UserError", "key", "load_config"]


def __getattr__(name: str) -> Any:
    """Imports the other tasks' schemas once one of them is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("isotrain.configs.options.tasks"), name)
