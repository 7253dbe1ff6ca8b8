"""A transformers model as training sees it: its attention, its output head, its weights, and the start-up checks."""

from isotrain.modeling.edges.hf_config import vocab_size
from isotrain.modeling.edges.meta_model import base_state_dict
from isotrain.modeling.model import Model

__all__ = ["Model", "base_state_dict", "vocab_size"]
