"""Of a multimodal model only the text model trains. This tells it from the other parts, and keeps those out of the way.

transformers builds some multimodal configs as the text model alone (Qwen3.5), and others whole (Gemma 3).
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedModel

from isotrain.modeling.edges.hf_config import HFConfig, is_multimodal
from isotrain.modeling.edges.meta_model import (
    HFModel,
    assign,
    has_class,
    is_within,
    meta_parameters,
    outer_layers,
    seeded,
)


def other_parts(lm: HFModel) -> list[str]:
    """Returns the paths of the modules and parameters that belong to neither the text model nor the head."""
    decoder = lm.get_decoder()
    if not is_multimodal(lm.config) or decoder in (lm, lm.base_model):
        return []
    text_parts = [decoder, lm.get_output_embeddings(), getattr(lm, "score", None)]

    def parts_in(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, _ in module.named_parameters(recurse=False):
            yield prefix + name
        for name, child in module.named_children():
            if child in text_parts:
                continue
            if any(inner in text_parts for inner in child.modules()):
                yield from parts_in(child, f"{prefix}{name}.")
            else:
                yield prefix + name

    return list(parts_in(lm, ""))


def set_other_parts_aside(lm: HFModel) -> None:
    """Freezes them, and takes the vision and audio towers out, so that those are never loaded, gathered or saved.

    Their small projectors stay, since some models run those on text too.
    """
    paths = other_parts(lm)
    for name, parameter in lm.named_parameters():
        if is_within(name, paths):
            parameter.requires_grad_(False)
    lm.towers_aside = {}
    for path, module in list(lm.named_modules()):
        if path in paths and isinstance(module, PreTrainedModel):
            lm.towers_aside[path] = module
            assign(lm, path, None)


@contextmanager
def with_towers(lm: HFModel) -> Iterator[None]:
    """Puts the towers back for a moment. They are still on the meta device."""
    towers = getattr(lm, "towers_aside", {})
    lm.towers_aside = {}
    for path, module in towers.items():
        assign(lm, path, module)
    try:
        yield
    finally:
        for path in towers:
            assign(lm, path, None)
        lm.towers_aside = towers


def prefixes_in_whole(lm: HFModel, whole: HFModel) -> dict[str, str]:
    """Maps the prefixes of the names in a text model alone to those that they have in the whole model."""

    def prefixes(model: HFModel) -> list[str]:
        embedding, head = outer_layers(model)
        decoder, _, _ = embedding.rpartition(".")
        return [f"{decoder}.", f"{head}."]

    return dict(zip(prefixes(lm), prefixes(whole), strict=True))


def replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def build_whole_model(hf_config: HFConfig) -> HFModel | None:
    """Builds a multimodal model with all its parts on the meta device, if transformers has such a class."""
    if not has_class(AutoModelForImageTextToText, hf_config):
        return None
    with meta_parameters(), seeded(0):
        return AutoModelForImageTextToText.from_config(copy.deepcopy(hf_config), trust_remote_code=False)
