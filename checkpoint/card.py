"""An export's model card. The source's own has scores that no longer hold, so only its licence carries over."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isotrain.configs.errors import UserError
from isotrain.data.files.hub_models import is_hub_name, model_file

CARD = "README.md"


def card_fields(model: str) -> dict[str, Any]:
    """Returns what a card says of the starting model. A local path is nobody else's business."""
    fields = {"base_model": str(model)} if is_hub_name(model) else {}
    with suppress(UserError, OSError, ValueError, LookupError, AttributeError, yaml.YAMLError):  # it has no such card
        stored = yaml.safe_load(Path(model_file(model, CARD) or "").read_text("utf-8-sig").split("---")[1])
        fields |= {name: stored[name] for name in ("license", "license_name", "license_link") if stored.get(name)}
    return fields


def card(fields: dict[str, Any], library: str, task: str, step: int) -> bytes:
    header = yaml.safe_dump(fields | {"library_name": library, "tags": ["isotrain"]})
    what = "LoRA adapter" if library == "peft" else "model"
    start = f", from {fields['base_model']}" if "base_model" in fields else ""
    return (
        f"---\n{header}---\n\nThis {what} was trained with isotrain's {task} task for {step:,} steps{start}.\n".encode()
    )
