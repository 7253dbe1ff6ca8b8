"""Under LoRA, a few rows of the frozen embedding and head train too, as with peft's `trainable_token_indices`.

peft wraps the layer, which would cost the chunked head. Here it stays a plain one, and each call writes the rows in.
"""

from typing import Any

import torch
from torch import nn

from isotrain.modeling.edges.meta_model import HFModel, outer_layers


class _TokenAdapter(nn.Module):
    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.tokens = ids
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(ids), width, device="meta"))


def add_token_rows(lm: HFModel, ids_by_layer: dict[str, list[int]]) -> None:
    """Takes the layers by the last part of their names. A head that is tied shares the embedding's rows."""
    adapters: dict[nn.Parameter, _TokenAdapter] = {}
    for path, layer in outer_layers(lm).items():
        ids = next((ids for name, ids in ids_by_layer.items() if path.rpartition(".")[2] == name.split(".")[-1]), None)
        if ids:
            adapters.setdefault(layer.weight, _TokenAdapter(ids, layer.weight.shape[1]))
        if layer.weight in adapters:
            layer.token_adapter = adapters[layer.weight]
            layer.register_forward_pre_hook(_write_rows)
            layer.register_forward_hook(_drop_alias, always_call=True)


def trained_rows(lm: HFModel) -> dict[str, list[int]]:
    layers = {path: layer for path, layer in outer_layers(lm).items() if hasattr(layer, "token_adapter")}
    return {path.rpartition(".")[2]: layer.token_adapter.tokens for path, layer in layers.items()}


def _write_rows(layer: Any, inputs: Any) -> None:
    """For this call, the weight is an alias of the frozen one, through which the gradient reaches the rows."""
    rows = layer.token_adapter.trainable_tokens_delta.to(layer.weight.dtype)
    vars(layer)["weight"] = layer.weight.data.index_copy_(0, layer.token_adapter.ids, rows)


def _drop_alias(layer: Any, inputs: Any, output: Any) -> None:
    vars(layer).pop("weight", None)
