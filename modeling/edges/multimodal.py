"""Of a multimodal model only the text model trains. This tells it from the other parts, and keeps those out of the way.

transformers builds some multimodal configs as the text model alone (Qwen3.5), and others whole (Gemma 3).
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel

from isotrain.modeling.edges.meta_model import HFModel, outer_layers

_TEXT_MODEL = "language_model."


def other_parts(lm: HFModel) -> list[str]:
    """Returns the paths of the modules and parameters that belong to neither the text model nor the head."""
    decoder = lm.get_decoder()
    if lm.config.get_text_config() is lm.config or decoder in (lm, lm.base_model):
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


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Says whether a module's or a tensor's dotted name is one of `paths`, or lies under one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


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
            _set_module(lm, path, None)


@contextmanager
def with_towers(lm: HFModel) -> Iterator[None]:
    """Puts the towers back for a moment. They are still on the meta device."""
    towers = getattr(lm, "towers_aside", {})
    lm.towers_aside = {}
    for path, module in towers.items():
        _set_module(lm, path, module)
    try:
        yield
    finally:
        for path in towers:
            _set_module(lm, path, None)
        lm.towers_aside = towers


def _set_module(lm: HFModel, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(lm.get_submodule(parent), name, module)


def text_name(name: str) -> str:
    """Returns what a tensor or a module is called in the text model alone, given any name it has in the whole."""
    return name.replace(_TEXT_MODEL, "", 1)


def keys_of_other_parts(keys: Iterable[str]) -> set[str]:
    """Returns those of a file's keys that are outside its text model. A file of a text model alone has none."""
    keys = set(keys)
    in_text_model = {key for key in keys if _TEXT_MODEL in key}
    if not in_text_model:
        return set()
    return {key for key in keys - in_text_model if not key.endswith(("lm_head.weight", "score.weight"))}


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
