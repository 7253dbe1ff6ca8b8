"""What peft, torch's wrappers and multimodal models add to the names of a model's tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

ADAPTER = "default"  # the adapter that trains
PEFT_PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # peft's name, though they replace the layer's own
_TEXT_MODEL = "language_model."
_WRAPPERS = re.compile(r"(?<![^.])(base_layer|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def base_state_dict(state_dict: Mapping[str, T]) -> dict[str, T]:
    """Returns a wrapped model's state dict under the base model's names, without the adapters' own entries.

    It undoes what peft, FSDP, `torch.compile` and activation checkpointing add to names. Nothing is merged.
    """
    entries = {}
    for name, value in state_dict.items():
        if not is_adapter(name) and ".original_module." not in name:
            entries[base_name(name)] = value
    return entries


def base_name(name: str) -> str:
    """Returns the name that a wrapped model's tensor has in the base model."""
    name = _WRAPPERS.sub("", name)
    name = name.removeprefix(PEFT_PREFIX)
    return re.sub(r"modules_to_save\.\w+\.", "", name)


def is_adapter(name: str) -> bool:
    return ".lora_" in name or ".token_adapter." in name


def peft_name(name: str) -> str:
    """Returns a parameter's key in an adapter's file."""
    return PEFT_PREFIX + re.sub(r"(\.lora_\w+)\.\w+\.", r"\1.", name)


def is_within(name: str, paths: Iterable[str]) -> bool:
    """Says whether a module's or a tensor's dotted name is one of `paths`, or lies under one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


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
