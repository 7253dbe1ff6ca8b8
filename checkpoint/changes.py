"""Which differences between a recipe and an earlier run's may stand when that run is resumed."""

import logging
from dataclasses import dataclass
from typing import Any

from isotrain.configs.errors import UserError
from isotrain.configs.keys import keys_of, show, values_of
from isotrain.configs.schema import Change, Config

log = logging.getLogger(__name__)

_FINGERPRINT_CHANGES: dict[str, Change] = {"task": "fixed", "reference model": "explicit"}
_REQUESTS = tuple(f"train.checkpoint.{name}" for name in ("load_path", "reset_data", "overwrite"))  # for one launch
FRESH_START = "choose another train.checkpoint.output_dir, or set train.checkpoint.overwrite to delete what is there"


@dataclass(frozen=True)
class Difference:
    text: str
    change: Change


def differences(
    config: Config, fingerprints: dict[str, str], recipe: dict[str, Any], stored: dict[str, str]
) -> list[Difference]:
    """A key that the stored `recipe` lacks is newer than it, and had what is now its default."""
    values = values_of(config)
    draws_its_base = config.model.lora.enable and not config.model.model_path
    special: dict[str, Change] = {"train.seed": "fixed"} if draws_its_base else {}
    found = [
        Difference(f"{name}: {show(before)} -> {show(values[name])}", special.get(name, key.change))
        for name, key in keys_of(type(config)).items()
        if (before := recipe.get(name, key.default)) != values[name] and key.change != "content"
    ]
    # A LoRA checkpoint holds no base weights, so it is of no use with others.
    changes: dict[str, Change] = {**_FINGERPRINT_CHANGES, "model": "fixed" if config.model.lora.enable else "explicit"}
    return found + [
        Difference(f"the {name}", changes.get(name, "stream"))
        for name, value in fingerprints.items()
        if stored.get(name, value) != value
    ]


def check_resume(found: list[Difference], where: object, is_explicit: bool, resets_data: bool) -> None:
    """Refuse what the user hasn't asked for, and print the rest."""

    def listed(*changes: Change) -> str:
        return "; ".join(difference.text for difference in found if difference.change in changes)

    if fixed := listed("fixed"):
        raise UserError(
            f"{where} can't be resumed with these changes: {fixed}. To build on it, run `isotrain export` on it and "
            f"name the result in model.model_path. To start afresh, {FRESH_START}."
        )
    if not is_explicit and (changed := listed("explicit", "stream")):
        reset = " --train.checkpoint.reset_data" if listed("stream") else ""
        raise UserError(
            f"{where} is from a run with another recipe. Changed: {changed}. To go on from it with these changes, add "
            f"--train.checkpoint.load_path {where}{reset}. To start afresh, {FRESH_START}."
        )
    if not resets_data and (changed := listed("stream")):
        raise UserError(
            f"The position in the data that {where} holds no longer applies. Changed: {changed}. "
            "Set train.checkpoint.reset_data to keep the weights, optimizer and step, and start the data anew."
        )
    for difference in found:
        if not difference.text.startswith(_REQUESTS):
            log.info(f"Changed since the checkpoint: {difference.text}")
