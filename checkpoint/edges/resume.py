"""The resume policy: which checkpoint a run starts from, and whether it may."""

import hashlib
import json
import logging
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotrain.checkpoint.edges.files import holds_something
from isotrain.checkpoint.edges.folder import FRESH_START, RunFolder
from isotrain.checkpoint.edges.format import (
    CHECKSUMS,
    FORMAT_VERSION,
    STATE,
    Checkpoint,
    RunState,
    newest_inside,
    newest_intact,
    read_checkpoint,
)
from isotrain.checkpoint.edges.provenance import (
    BITWISE,
    CODE,
    ORIGIN,
    REFERENCE,
    Difference,
    check_resume,
    check_same_bits,
    differences,
    fingerprint_user_code,
    versions,
)
from isotrain.checkpoint.options.migrate import upgrade
from isotrain.common.errors import UserError
from isotrain.common.hub_models import is_hub_name
from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.common.user_code import fingerprint_code, names_a_function, split_entry
from isotrain.configs.keys import values_of
from isotrain.configs.schema import CheckpointConfig, Config, ModelConfig
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.decisions import Decisions, end_stage
from isotrain.modeling.edges.weights import fingerprint_model
from isotrain.parallel.options.bitwise import conditions
from isotrain.parallel.world import Finished, World

log = logging.getLogger(__name__)

_LOAD_PATH = "train.checkpoint.load_path"
# A change to one of these gives a finished run more to do.
LIMITS = ("max_steps", "num_train_epochs", "max_tokens", "early_stopping_patience")
# After a change to one of these, a place in a source would point at other rows.
_ORDER_KEYS = ("train.seed", "data.shuffle", "data.text_unit", "data.text_keys", "data.data_type")


@dataclass(frozen=True)
class Start:
    """Where a run starts, and what is known of the run before it."""

    checkpoint: Checkpoint | None
    is_explicit: bool  # whether the user chose the checkpoint for this launch, in load_path
    state: RunState
    recipe: dict[str, Any]  # the earlier run's, by dotted key; empty if there was none
    fingerprints: dict[str, str]  # the earlier run's
    damaged: list[Path]  # the newer checkpoints that were passed over


def check_folder_for_evaluation(folder: RunFolder) -> None:
    """Keeps a launch that only evaluates out of a folder with a run, whose recipe and metrics it would replace."""
    newest = newest_inside(folder.path)
    has_trained = folder.record.get("recipe", {}).get("train.max_steps", 0) != 0
    if not (newest or has_trained or holds_something(folder.path / "model")):
        return
    advice = "Choose another train.checkpoint.output_dir."
    if newest:
        advice += f" To evaluate that run, also add --{_LOAD_PATH} {newest}."
    raise UserError(f"train.max_steps 0 only evaluates, and {folder.path} holds a run that has trained. {advice}")


def choose_start(folder: RunFolder, options: CheckpointConfig, world: World) -> Start:
    """Chooses the folder's newest intact checkpoint, or the one in `load_path`, or none. Every rank calls this."""
    checkpoint: Checkpoint | None = None
    damaged: list[Path] = []
    if not options.overwrite:
        checkpoint, damaged = newest_intact(folder.checkpoints, world)

    if options.load_path == "auto":
        is_explicit = False
        if checkpoint is None and any(holds_something(path) for path in damaged):
            raise UserError(f"Every checkpoint in {folder.path} is damaged. Restore one, or {FRESH_START}.")
    elif checkpoint and checkpoint.recipe[_LOAD_PATH] == options.load_path:
        is_explicit = False  # a job that began from `load_path` and was requeued goes on from its own checkpoints
    else:
        is_explicit = True
        checkpoint = _named_checkpoint(folder, checkpoint, options, world)

    if checkpoint is None:
        record = folder.record
        return Start(None, False, RunState(), record.get("recipe", {}), record.get("fingerprints", {}), damaged)
    checkpoint.state.take_evaluation(folder.record)
    return Start(
        checkpoint, is_explicit, replace(checkpoint.state), checkpoint.recipe, checkpoint.fingerprints, damaged
    )


def recall_data(start: Start, config: Config, corpus: Corpus, world: World) -> Decisions:
    """Completes the starting state, once the sources are open, and returns what it has decided about them.

    It starts the data's epochs or the schedule anew, if asked to. Steps and tokens count on from the first run's start.
    """
    state, options = start.state, config.train.checkpoint
    if start.checkpoint and start.checkpoint.format_version < FORMAT_VERSION:
        upgrade(state, start.checkpoint, corpus, world)
    if start.is_explicit and options.reset_data:
        _check_hold_out(start, config, corpus)
        state.decisions, passed_over = world.on_main(lambda: _end_stage(start, config))
        state.epoch_progress, state.skipped, state.lanes = 0, 0, None
        state.counts = Counter(passed_over=passed_over)
        state.schedule_start = state.schedule_start._replace(epoch_progress=0)
    if start.is_explicit and options.reset_schedule:
        log.info(f"The schedule starts anew after step {state.step}, and spans the rest of the run.")
        state.schedule_start = state.position
    return state.decisions


def _end_stage(start: Start, config: Config) -> tuple[Decisions, int]:
    """Moves the lanes' places to their sources. Also returns how many documents are left partly learned."""
    decisions, lanes, values = start.state.decisions, start.state.lanes or [], values_of(config)
    sources = decisions.sources[: len(start.recipe["data.weights"]) or 1]
    changed = [name for name in _ORDER_KEYS if start.recipe[name] != values[name]]
    if not changed:
        with suppress(ValueError):  # a source that an upgrade couldn't open had several readers for a lane
            return decisions, end_stage(sources, lanes)
    log.warning(f"With other {' and '.join(changed) or 'sources'}, the data starts anew, so rows may come again.")
    return replace(decisions, sources=[]), 0


def _check_hold_out(start: Start, config: Config, corpus: Corpus) -> None:
    opened = {source.fingerprint for source in corpus.sources}
    fractions = [source.eval_fraction for source in start.state.decisions.sources if source.fingerprint in opened]
    if set(redact(start.recipe["data.train_path"])) & set(redact(config.data.train_path)):
        fractions.append(start.recipe.get("data.eval_fraction", 0))
    if config.data.eval_fraction > min(fractions, default=1):
        raise UserError(
            f"data.eval_fraction {config.data.eval_fraction:g} would hold out rows that the checkpoint may have "
            f"trained on. Leave it at {min(fractions):g}, and name other rows in data.eval_path."
        )


def _named_checkpoint(
    folder: RunFolder, newest: Checkpoint | None, options: CheckpointConfig, world: World
) -> Checkpoint:
    """Reads the checkpoint in `load_path`, unless going on from it would replace results in the folder."""
    path = Path(options.load_path).expanduser()
    if not (path / STATE).exists() and not (path / CHECKSUMS).exists():
        hint = "Name a folder like checkpoints/global_step_500."
        inside = newest_inside(path)
        if inside:
            hint = f"Did you mean {inside}?"
        raise UserError(f"{_LOAD_PATH}: {path} is not a checkpoint. {hint}")
    if newest and path.resolve() == newest.folder.resolve():
        return newest

    # A run that began from the same checkpoint and saved none of its own has nothing to lose.
    began_there = folder.record.get("recipe", {}).get(_LOAD_PATH) == options.load_path
    would_replace = newest or (folder.record and not began_there)
    if would_replace and not options.overwrite:
        raise UserError(f"{folder.path} holds results that going on from {path} would replace: {FRESH_START}.")
    return read_checkpoint(path, world)


def take_fingerprints(
    config: Config, corpus: Corpus, reference: ModelConfig | None, earlier: dict[str, str], world: World
) -> dict[str, str]:
    """Identifies the models and the data by their content, so that moving them is no change. Every rank calls this."""

    def of_models() -> dict[str, str]:
        fingerprints = {"model": fingerprint_model(config.model), REFERENCE: ""}
        if reference is not None:
            fingerprints[REFERENCE] = fingerprint_model(reference)
        for entry in config.named_code().get("rl.rewards", []):
            if ("/" in entry and not entry.endswith(".py") and is_hub_name(entry)) or os.path.isdir(locate(entry)):
                with suppress(UserError):  # loading it will say what is wrong
                    fingerprints[CODE + entry] = fingerprint_model(ModelConfig(model_path=entry))
        return fingerprints | _fingerprint_origin(config.train.checkpoint.load_path, earlier)

    fingerprints = world.on_main(of_models) | {"task": config.task} | corpus.fingerprints()
    if config.named_code():
        with world.sync_errors():
            fingerprints |= _fingerprint_code(config)
    if config.train.bitwise:
        fingerprints |= {
            BITWISE + name: value for name, value in (versions() | conditions(config, world.device)).items()
        }
    world.check_same(fingerprints)
    return fingerprints | world.on_main(lambda: fingerprint_user_code(earlier))


def _fingerprint_origin(load_path: str, earlier: dict[str, str]) -> dict[str, str]:
    """Once the run has checkpoints of its own, the one that it began from may be deleted."""
    name = ORIGIN + load_path
    with suppress(OSError, ValueError):
        listed = json.loads((Path(load_path).expanduser() / CHECKSUMS).read_bytes())
        tensors = sorted(listed[file]["crc32"] for file in listed if file.endswith(".safetensors"))
        return {name: hashlib.sha256(repr(tensors).encode()).hexdigest()}
    return {name: earlier[name]} if name in earlier else {}


def _fingerprint_code(config: Config) -> dict[str, str]:
    fingerprints = {}
    for key, entries in config.named_code().items():
        for entry in filter(names_a_function, entries):
            place, _ = split_entry(entry)
            fingerprints[CODE + place] = fingerprint_code(key, entry)
    return fingerprints


def check_changes(start: Start, config: Config, fingerprints: dict[str, str], folder: Path) -> list[Difference]:
    """Refuses the changes since the earlier run that the user hasn't asked for, and returns the rest."""
    if not start.recipe:
        return []
    found = differences(config, fingerprints, start.recipe, start.fingerprints)
    if start.checkpoint:
        resets_data = start.is_explicit and config.train.checkpoint.reset_data
        check_resume(found, start.checkpoint.folder, start.is_explicit, resets_data)
        check_same_bits(fingerprints, start.fingerprints, start.checkpoint.folder, start.is_explicit)
    elif changed := "; ".join(difference.text for difference in found if difference.change != "free"):
        raise UserError(f"{folder} holds a run with another recipe ({changed}): {FRESH_START}.")
    return found


def check_unfinished(start: Start, config: Config, folder: RunFolder) -> None:
    """Raises `Finished` if the run in the folder has already done all that the recipe asks."""
    if start.is_explicit or not folder.record.get("finished"):
        return
    is_same_length = all(folder.record["recipe"].get(f"train.{name}") == getattr(config.train, name) for name in LIMITS)
    if is_same_length:
        check_needs_export(config, folder)
    if start.checkpoint is None:
        raise UserError(f"{folder.path} holds a finished run with no checkpoint to go on from: {FRESH_START}.")


def check_needs_export(config: Config, folder: RunFolder) -> None:
    """Raises `Finished` for a finished run with no step left, unless the recipe asks for an export that it lacks."""
    options, recipe = config.train.checkpoint, folder.record["recipe"]
    has_export = recipe["train.checkpoint.save_hf_weights"] and (folder.path / "model").exists()
    has_export &= options.export_dtype == recipe["train.checkpoint.export_dtype"]
    has_export &= options.keep_best in (None, recipe.get("train.checkpoint.keep_best"))
    if has_export or not options.save_hf_weights:
        limits = "train.max_steps, num_train_epochs or max_tokens"
        if folder.record.get("stopped_early"):
            limits = "train.early_stopping_patience"
        log.info(f"The run in {folder.path} is finished. To train on, raise {limits}.")
        raise Finished
