"""From files to batches. `files/` reads rows, `rows/` tokenises them, and the stream packs them into steps."""

import importlib
from typing import TYPE_CHECKING, Any

from isotrain.data.batch import IGNORED, Batch, Sample
from isotrain.data.edges.corpus import Corpus
from isotrain.data.encoder import Encoder, TextEncoder

if TYPE_CHECKING:
    from isotrain.data.options.pairs import PairEncoder, RewardEncoder

__all__ = ["IGNORED", "Batch", "Corpus", "Encoder", "PairEncoder", "RewardEncoder", "Sample", "TextEncoder"]


def __getattr__(name: str) -> Any:
    if name in ("PairEncoder", "RewardEncoder"):
        return getattr(importlib.import_module("isotrain.data.options.pairs"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
