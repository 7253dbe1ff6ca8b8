"""The resume policy: which checkpoint a run starts from, and which differences from the earlier run may stand."""

import copy
import datetime
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.checkpoint.edges.files import holds_something
from isotrain.checkpoint.edges.folder import FRESH_START, RunFolder
from isotrain.checkpoint.edges.provenance import BITWISE, BUNDLED, CODE, ORIGIN, REFERENCE, SCRIPT, is_same
from isotrain.checkpoint.edges.state import Checkpoint, RunState, newest_intact
from isotrain.common.errors import UserError
from isotrain.common.secrets import redact
from isotrain.configs.keys import Change, keys_of, show, values_of
from isotrain.configs.schema import Config, parse_lr_scales
from isotrain.data.edges.corpus import EVAL_FILES
from isotrain.parallel.edges.process import Finished
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

# A change to one of these gives a finished run more to do.
_LIMITS = ("max_steps", "num_train_epochs", "max_tokens", "early_stopping_patience")
# These keys ask something of one launch, so their changes aren't worth a line in the log.
_RESET_KEYS = ("train.checkpoint.reset_data", "train.checkpoint.reset_schedule")
_LAUNCH_KEYS = ("train.checkpoint.load_path", "train.checkpoint.overwrite", *_RESET_KEYS)


@dataclass(frozen=True)
class Start:
    """Where a run starts, and what is known of the run before it."""

    checkpoint: Checkpoint | None
    is_explicit: bool  # whether the user chose the checkpoint for this launch, in load_path
    state: RunState
    recipe: dict[str, Any]  # the earlier run's, by dotted key; empty if there was none
    fingerprints: dict[str, str]  # the earlier run's
    damaged: list[Path]  # the newer checkpoints that were passed over


def choose_start(folder: RunFolder, world: World) -> Start:
    """Chooses the folder's newest intact checkpoint, or the one in `load_path`, or none. Every rank calls this."""
    options, record = folder.options, folder.record
    checkpoint, damaged = (None, []) if options.overwrite else newest_intact(folder.checkpoints, world)
    # A job that began from `load_path` and was requeued goes on from its own checkpoints.
    is_explicit = options.load_path not in ("auto", checkpoint and checkpoint.recipe["train.checkpoint.load_path"])
    if is_explicit:
        from isotrain.checkpoint.options.load_path import named_checkpoint

        checkpoint = named_checkpoint(folder, checkpoint, world)
    if checkpoint is None:
        if any(map(holds_something, damaged)):
            raise UserError(f"Every checkpoint in {folder.path} is damaged. Restore one, or {FRESH_START}.")
        return Start(None, False, RunState(), record.get("recipe", {}), record.get("fingerprints", {}), damaged)
    checkpoint.state.take_evaluation(record)
    state = replace(checkpoint.state)
    return Start(checkpoint, is_explicit, state, checkpoint.recipe, checkpoint.fingerprints, damaged)


def as_it_runs(config: Config, start: Start, world: World) -> Config:
    """Returns a copy with what the run keeps from its first launch: the date that templates print, and ChatML."""
    config = copy.deepcopy(config)
    if config.data.chat_template == "auto" and start.recipe.get("data.chat_template") == "chatml":
        config.data.chat_template = "chatml"
    if config.data.template_date is None:
        today = world.broadcast(datetime.date.today().isoformat())
        config.data.template_date = start.recipe.get("data.template_date") or today
    return config


class Difference(NamedTuple):
    """One way in which a run differs from the earlier one, and what it takes for that to stand."""

    name: str  # of the key or the fingerprint
    text: str
    change: Change


def check_changes(start: Start, config: Config, fingerprints: dict[str, str]) -> list[Difference]:
    """Refuses the changes since the earlier run that the user hasn't asked for, and returns the rest."""
    if not start.recipe:
        return []
    found = [*_changed_keys(config, start.recipe), *_changed_content(config, fingerprints, start)]
    resets_data = start.is_explicit and config.train.checkpoint.reset_data
    is_allowed = {"free": True, "explicit": start.is_explicit, "stream": resets_data, "fixed": False}
    refused = {difference.text: difference.change for difference in found if not is_allowed[difference.change]}
    if refused:
        place, remedy = config.train.checkpoint.output_dir, ""
        if start.checkpoint:
            place = str(start.checkpoint.folder)
            reset = " --train.checkpoint.reset_data" if "stream" in refused.values() else ""
            remedy = f"To go on from it anyway, add --train.checkpoint.load_path {place}{reset}. "
            if "fixed" in refused.values():
                remedy = "To build on it, run `isotrain export` on it and name the result in model.model_path. "
        raise UserError(
            f"{place} can't be resumed with another recipe. Changed: {'; '.join(refused)}. "
            f"{remedy}To start afresh, {FRESH_START}."
        )
    for difference in found:
        if start.checkpoint and difference.name not in _LAUNCH_KEYS:
            level = logging.WARNING if difference.name.startswith(BITWISE) else logging.INFO
            log.log(level, f"Changed since the checkpoint: {difference.text}")
    return found


def _changed_keys(config: Config, earlier: dict[str, Any]) -> Iterator[Difference]:
    """Compares the recipes, apart from the keys that name something with a fingerprint."""
    values, earlier = redact(values_of(config)), redact(earlier)
    frozen = _frozen_texts(config.train.optimizer.lr_scales)
    # A script that adds keys has its own objective too, so another script must not go on from it unasked.
    for name in sorted(earlier.keys() - values.keys() - {"data.order"}):  # an older run.json has that key
        yield Difference(name, f"{name}, which this script doesn't have", "explicit")
    for name, key in keys_of(type(config)).items():
        before, change = earlier.get(name, key.default), key.change  # a key that is newer had what is now its default
        if before == values[name] or change == "content":
            continue
        # A checkpoint holds no frozen weights, and random ones are drawn from the seed again.
        if name == "train.seed" and (frozen or (config.model.lora.enable and not config.model.model_path)):
            change = "fixed"
        if name == "train.optimizer.lr_scales" and _frozen_texts(before) != frozen:
            change = "fixed"
        if name in _RESET_KEYS and values[name]:  # a run that goes on from its own checkpoints would pass over it
            change = "explicit"
        yield Difference(name, f"{name}: {show(before)} -> {show(values[name])}", change)


def _frozen_texts(lr_scales: list[str]) -> set[str]:
    return {scale.text for scale in parse_lr_scales(lr_scales) if scale.factor == 0}


def _changed_content(config: Config, fingerprints: dict[str, str], start: Start) -> Iterator[Difference]:
    """Compares the fingerprints that both runs have."""
    has_frozen_weights = config.model.lora.enable or _frozen_texts(config.train.optimizer.lr_scales)
    kinds: dict[str, tuple[str, Change]] = {  # by how a fingerprint's name starts. The braces get the rest of it
        "task": ("the task", "fixed"),
        "model": ("the model", "fixed" if has_frozen_weights else "explicit"),
        REFERENCE: ("the reference model or teacher", "explicit"),
        CODE: ("the contents of {}", "explicit"),
        ORIGIN: ("the checkpoint that it began from, {}", "explicit"),
        "remote/": ("the remote files of data.train_path", "explicit"),
        EVAL_FILES: (f"the {EVAL_FILES}", "free"),
        "": ("the {}", "stream"),
    }
    is_upgrade = fingerprints.get(BUNDLED) and fingerprints[BUNDLED] == start.fingerprints.get(BUNDLED)
    for name, now in fingerprints.items():
        before = start.fingerprints.get(name, now)
        if name.startswith(BITWISE):
            if before != now and start.checkpoint:
                text = f"for the bits of train.bitwise, {name.removeprefix(BITWISE)}: {before} -> {now}"
                yield Difference(name, text, "explicit")
        elif not (is_same(before, now) or name == BUNDLED or (name == SCRIPT and is_upgrade)):
            prefix = next(filter(name.startswith, kinds))
            text, change = kinds[prefix]
            yield Difference(name, text.format(name.removeprefix(prefix)), change)


def check_unfinished(start: Start, config: Config, folder: RunFolder) -> None:
    """Raises `Finished` if the run in the folder has already done all that the recipe asks."""
    if start.is_explicit or not folder.record.get("finished"):
        return
    if all(folder.record["recipe"].get(f"train.{name}") == getattr(config.train, name) for name in _LIMITS):
        as_it_finished(config, folder)
    if start.checkpoint is None:
        raise UserError(f"{folder.path} holds a finished run with no checkpoint to go on from: {FRESH_START}.")


def as_it_finished(config: Config, folder: RunFolder) -> Config:
    """For a finished run with no step left, returns a copy with its limits. Raises `Finished` if it lacks no export."""
    options, recipe = config.train.checkpoint, folder.record["recipe"]
    has_export = recipe["train.checkpoint.save_hf_weights"] and (folder.path / "model").exists()
    has_export &= options.export_dtype == recipe["train.checkpoint.export_dtype"]
    has_export &= options.keep_best in (None, recipe.get("train.checkpoint.keep_best"))
    if has_export or not options.save_hf_weights:
        limits = "max_steps, num_train_epochs or max_tokens"
        if folder.record.get("stopped_early"):
            limits = "early_stopping_patience"
        log.info(f"The run in {folder.path} is finished. To train on, raise train.{limits}.")
        raise Finished
    config = copy.deepcopy(config)
    for name in _LIMITS:
        setattr(config.train, name, recipe.get(f"train.{name}"))
    return config
