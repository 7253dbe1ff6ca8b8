"""Going on from the checkpoint in `train.checkpoint.load_path`, perhaps with new data or a new schedule."""

import hashlib
import json
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotrain.checkpoint.edges.folder import FRESH_START, RunFolder
from isotrain.checkpoint.edges.provenance import ORIGIN
from isotrain.checkpoint.edges.state import Checkpoint, RunState, read_checkpoint
from isotrain.checkpoint.store import CHECKSUMS, STATE, list_checkpoints
from isotrain.common.errors import UserError
from isotrain.common.secrets import redact
from isotrain.configs.keys import values_of
from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.decisions import Decisions
from isotrain.data.options.stages import end_stage
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_KEY = "train.checkpoint.load_path"
# After a change to one of these, a place in a source would point at other rows.
_ORDER_KEYS = ("train.seed", "data.shuffle", "data.text_unit", "data.text_keys", "data.data_type", "data.transform")


def named_checkpoint(folder: RunFolder, newest: Checkpoint | None, world: World) -> Checkpoint:
    """Reads the checkpoint in `load_path`, unless going on from it would replace results in the folder."""
    options = folder.options
    path = Path(options.load_path).expanduser()
    if not (path / STATE).exists() and not (path / CHECKSUMS).exists():
        inside = list_checkpoints(path / "checkpoints") or list_checkpoints(path)
        hint = f"Did you mean {inside[max(inside)]}?" if inside else "Name a folder like checkpoints/global_step_500."
        raise UserError(f"{_KEY}: {path} is not a checkpoint. {hint}")
    if newest and path.resolve() == newest.folder.resolve():
        return newest

    # A run that began from the same checkpoint and saved none of its own has nothing to lose.
    began_there = folder.record.get("recipe", {}).get(_KEY) == options.load_path
    if (newest or (folder.record and not began_there)) and not options.overwrite:
        raise UserError(f"{folder.path} holds results that going on from {path} would replace: {FRESH_START}.")
    return read_checkpoint(path, world)


def fingerprint_origin(load_path: str, earlier: dict[str, str]) -> dict[str, str]:
    """Once the run has checkpoints of its own, the one that it began from may be deleted."""
    name = ORIGIN + load_path
    with suppress(OSError, ValueError):
        listed = json.loads((Path(load_path).expanduser() / CHECKSUMS).read_bytes())
        tensors = sorted(listed[file]["crc32"] for file in listed if file.endswith(".safetensors"))
        return {name: hashlib.sha256(repr(tensors).encode()).hexdigest()}
    return {name: earlier[name]} if name in earlier else {}


def apply_resets(state: RunState, earlier: dict[str, Any], config: Config, corpus: Corpus, world: World) -> None:
    """Starts the data's epochs or the schedule anew, if asked to. Steps and tokens count on from the first run's."""
    if config.train.checkpoint.reset_data:
        _check_hold_out(state, earlier, config, corpus)
        state.decisions, passed_over = world.on_main(lambda: _end_stage(state, earlier, config))
        state.epoch_progress, state.skipped, state.lanes = 0, 0, None
        state.counts = Counter(passed_over=passed_over)
        state.schedule_start = state.schedule_start._replace(epoch_progress=0)
    if config.train.checkpoint.reset_schedule:
        log.info(f"The schedule starts anew after step {state.step}, and spans the rest of the run.")
        state.schedule_start = state.position


def _end_stage(state: RunState, earlier: dict[str, Any], config: Config) -> tuple[Decisions, int]:
    """Moves the lanes' places to their sources. Also returns how many documents are left partly learned."""
    values = values_of(config)
    changed = [name for name in _ORDER_KEYS if earlier.get(name) != values[name]]
    if not changed:
        sources = state.decisions.sources[: len(earlier["data.weights"]) or 1]
        with suppress(ValueError):  # a source that an upgrade couldn't open had several readers for a lane
            return state.decisions, end_stage(sources, state.lanes or [])
    log.warning(f"With other {' and '.join(changed) or 'sources'}, the data starts anew, so rows may come again.")
    return replace(state.decisions, sources=[]), 0


def _check_hold_out(state: RunState, earlier: dict[str, Any], config: Config, corpus: Corpus) -> None:
    opened = {source.fingerprint for source in corpus.sources}
    fractions = [source.eval_fraction for source in state.decisions.sources if source.fingerprint in opened]
    if set(redact(earlier["data.train_path"])) & set(redact(config.data.train_path)):
        fractions.append(earlier.get("data.eval_fraction", 0))
    if config.data.eval_fraction > min(fractions, default=1):
        raise UserError(
            f"data.eval_fraction {config.data.eval_fraction:g} would hold out rows that the checkpoint may have "
            f"trained on. Leave it at {min(fractions):g}, and name other rows in data.eval_path."
        )
