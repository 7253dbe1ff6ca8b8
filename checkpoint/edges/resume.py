"""The resume policy: which checkpoint a run starts from, what made that one, and which differences may stand."""

import copy
import datetime
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import subprocess
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from isotrain.checkpoint.edges.files import holds_something
from isotrain.checkpoint.edges.state import Checkpoint, RunState, newest_intact, read_checkpoint
from isotrain.checkpoint.store import CHECKSUMS, STATE, list_checkpoints
from isotrain.common.errors import UserError
from isotrain.common.hub_models import is_hub_name
from isotrain.common.secrets import redact
from isotrain.common.user_code import fingerprint_imports, imported_code, is_same, locate
from isotrain.configs.keys import Change, keys_of, show, values_of
from isotrain.configs.schema import Config, ModelConfig, parse_lr_scales
from isotrain.data.edges.corpus import EVAL_FILES, Corpus
from isotrain.data.order import Decisions
from isotrain.modeling.edges.weights import fingerprint_model
from isotrain.parallel.edges.process import Finished
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

FRESH_START = "choose another train.checkpoint.output_dir, or set train.checkpoint.overwrite"
_LOAD_PATH = "train.checkpoint.load_path"
_RESET_KEYS = ("train.checkpoint.reset_data", "train.checkpoint.reset_schedule")
# These keys ask something of one launch, so their changes aren't worth a line in the log.
_LAUNCH_KEYS = (_LOAD_PATH, "train.checkpoint.overwrite", *_RESET_KEYS)
# A change to one of these gives a finished run more to do.
_LIMITS = ("max_steps", "num_train_epochs", "max_tokens", "early_stopping_patience")
# After a change to one of these, a place in a source would point at other rows.
_ORDER_KEYS = ("train.seed", "data.shuffle", "data.text_unit", "data.text_keys", "data.data_type", "data.transform")

# These are stored names of fingerprints, or their beginnings.
REFERENCE = "reference model"  # or teacher
BITWISE = "bitwise/"  # a bitwise run's conditions, in plain text
ORIGIN = "origin/"  # the checkpoint in `load_path`
CODE = "code/"
SCRIPT = CODE + "the script"
BUNDLED = "bundled script"  # its name, if the script is one of isotrain's own

_PACKAGES = ("isotrain", "transformers", "tokenizers", "safetensors", "numpy", "pyarrow", "peft", "bitsandbytes")
_GPU_PACKAGES = ("triton", "flash-attn-3")
_ROOT = Path(__file__).resolve().parents[2]
_Read = Callable[[Path, World], Checkpoint]


class Difference(NamedTuple):
    """One way in which a run differs from the earlier one, and what it takes for that to stand."""

    name: str  # of the key or the fingerprint
    text: str
    change: Change


class Start:
    """Where a run starts: at its folder's newest intact checkpoint, at the one in `load_path`, or at none.

    `record` is the earlier run's run.json. Every rank makes one, and calls its methods.
    """

    def __init__(
        self, config: Config, folder: Path, record: dict[str, Any], world: World, read: _Read = read_checkpoint
    ) -> None:
        self.options, self.folder, self.record, self.world = config.train.checkpoint, folder, record, world
        own = folder / "checkpoints"
        checkpoint, self.damaged = (None, []) if self.options.overwrite else newest_intact(own, world)
        # The user has chosen the checkpoint for this launch, unless the job began there and was requeued.
        self.is_explicit = self.options.load_path not in ("auto", checkpoint and checkpoint.recipe[_LOAD_PATH])
        if self.is_explicit:
            checkpoint = self._named_checkpoint(checkpoint, read)
        if checkpoint is None and any(map(holds_something, self.damaged)):
            raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or {FRESH_START}.")

        self.checkpoint, self.state = checkpoint, RunState()
        self.recipe: dict[str, Any] = record.get("recipe", {})  # the earlier run's, by dotted key
        self.fingerprints: dict[str, str] = record.get("fingerprints", {})  # likewise
        self.starts_folder = True  # whether the folder has no steps of this run yet
        if checkpoint:
            checkpoint.state.take_evaluation(record)
            self.state = replace(checkpoint.state)
            self.recipe, self.fingerprints = checkpoint.recipe, checkpoint.fingerprints
            path = checkpoint.folder  # one of its own may be a link in the folder, or be named by a link to it
            self.starts_folder = own.resolve() not in (path.parent.resolve(), path.resolve().parent)
        if self.starts_folder:  # these are of another folder's steps
            self.state.best, self.state.kept_steps, self.state.awaits_evaluation = None, [], False
            self.state.health.good_step = None

        # A run keeps the date that its templates print, and ChatML, from its first launch.
        self.config = copy.deepcopy(config)
        if config.data.chat_template == "auto" and self.recipe.get("data.chat_template") == "chatml":
            self.config.data.chat_template = "chatml"
        if config.data.template_date is None:
            today = world.broadcast(datetime.date.today().isoformat())
            self.config.data.template_date = self.recipe.get("data.template_date") or today

    def _named_checkpoint(self, newest: Checkpoint | None, read: _Read) -> Checkpoint:
        """Reads the checkpoint in `load_path`, unless going on from it would replace results in the folder."""
        path = Path(self.options.load_path).expanduser()
        if not (path / STATE).exists() and not (path / CHECKSUMS).exists():
            inside = list_checkpoints(path / "checkpoints") or list_checkpoints(path)
            hint = f" Did you mean {inside[max(inside)]}?" if inside else ""
            raise UserError(f"{_LOAD_PATH}: {path} is not a checkpoint, such as checkpoints/global_step_500.{hint}")
        if newest and path.resolve() == newest.folder.resolve():
            return newest
        # A run that began from the same checkpoint and saved none of its own has nothing to lose.
        began_there = self.record.get("recipe", {}).get(_LOAD_PATH) == self.options.load_path
        if (newest or (self.record and not began_there)) and not self.options.overwrite:
            raise UserError(f"{self.folder} holds results that going on from {path} would replace: {FRESH_START}.")
        return read(path, self.world)

    def recall(self, corpus: Corpus) -> Decisions:
        """Returns what the earlier run decided about the data, upgraded and reset as far as need be."""
        if self.checkpoint and self.checkpoint.has_older_format:
            from isotrain.checkpoint.options.migrate import upgrade

            upgrade(self.state, self.checkpoint, self.config, corpus, self.world)
        if self.is_explicit:
            self._apply_resets(corpus)
        return self.state.decisions

    def _apply_resets(self, corpus: Corpus) -> None:
        """Starts the data's epochs or the schedule anew, if asked to. Steps and tokens count on."""
        state = self.state
        if self.options.reset_data:
            self._check_hold_out(corpus)
            state.decisions, passed_over = self.world.on_main(self._end_stage)
            state.epoch_progress, state.skipped, state.lanes = 0, 0, None
            state.counts = Counter(passed_over=passed_over)
            state.schedule_start = state.schedule_start._replace(epoch_progress=0)
        if self.options.reset_schedule:
            log.info(f"The schedule starts anew after step {state.step}, and spans the rest of the run.")
            state.schedule_start = state.position

    def _end_stage(self) -> tuple[Decisions, int]:
        """Moves the lanes' places to their sources. Also returns how many documents are left partly learned."""
        from isotrain.data.options.stages import end_stage

        decisions, values = self.state.decisions, values_of(self.config)
        changed = [name for name in _ORDER_KEYS if self.recipe.get(name) != values[name]]
        if not changed:
            sources = decisions.sources[: len(self.recipe["data.weights"]) or 1]
            with suppress(ValueError):  # a source that an upgrade couldn't open had several readers for a lane
                return decisions, end_stage(sources, self.state.lanes or [])
        log.warning(f"With other {' and '.join(changed) or 'sources'}, the data starts anew, so rows may come again.")
        return replace(decisions, sources=[]), 0

    def _check_hold_out(self, corpus: Corpus) -> None:
        data, opened = self.config.data, {source.fingerprint for source in corpus.sources}
        fractions = [source.eval_fraction for source in self.state.decisions.sources if source.fingerprint in opened]
        if set(redact(self.recipe["data.train_path"])) & set(redact(data.train_path)):
            fractions.append(self.recipe.get("data.eval_fraction", 0))
        if data.eval_fraction > min(fractions, default=1):
            raise UserError(
                f"data.eval_fraction {data.eval_fraction:g} would hold out rows that the checkpoint may have "
                f"trained on. Leave it at {min(fractions):g}, and name other rows in data.eval_path."
            )

    def differences(self, fingerprints: dict[str, str]) -> list[Difference]:
        return [*self._changed_keys(), *self._changed_content(fingerprints)] if self.recipe else []

    def check_changes(self, fingerprints: dict[str, str]) -> list[Difference]:
        """Refuses the changes since the earlier run that the user hasn't asked for, and returns the rest."""
        found = self.differences(fingerprints)
        resets_data = self.is_explicit and self.options.reset_data
        is_allowed = {"free": True, "explicit": self.is_explicit, "stream": resets_data, "fixed": False}
        refused = {difference.text: difference.change for difference in found if not is_allowed[difference.change]}
        if refused:
            place, remedy = self.folder, ""
            if self.checkpoint:
                place = self.checkpoint.folder
                reset = " --train.checkpoint.reset_data" if "stream" in refused.values() else ""
                remedy = f"To go on from it anyway, add --{_LOAD_PATH} {place}{reset}. "
                if "fixed" in refused.values():
                    remedy = "To build on it, run `isotrain export` on it and name the result in model.model_path. "
            raise UserError(
                f"{place} can't be resumed with another recipe. Changed: {'; '.join(refused)}. "
                f"{remedy}To start afresh, {FRESH_START}."
            )
        for difference in found:
            if self.checkpoint and difference.name not in _LAUNCH_KEYS:
                level = logging.WARNING if difference.name.startswith(BITWISE) else logging.INFO
                log.log(level, f"Changed since the checkpoint: {difference.text}")
        return found

    def _changed_keys(self) -> Iterator[Difference]:
        """Compares the recipes, apart from the keys that name something with a fingerprint."""
        config = self.config
        values, earlier = redact(values_of(config)), redact(self.recipe)
        frozen = _frozen_texts(config.train.optimizer.lr_scales)
        # A script that adds keys has its own objective too, so another script must not go on from it unasked.
        for name in sorted(earlier.keys() - values.keys() - {"data.order"}):  # an older run.json has that key
            yield Difference(name, f"{name}, which this script doesn't have", "explicit")
        for name, key in keys_of(type(config)).items():
            before, change = earlier.get(name, key.default), key.change  # a newer key had what is now its default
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

    def _changed_content(self, fingerprints: dict[str, str]) -> Iterator[Difference]:
        """Compares the fingerprints that both runs have."""
        has_frozen_weights = self.config.model.lora.enable or _frozen_texts(self.config.train.optimizer.lr_scales)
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
        is_upgrade = fingerprints.get(BUNDLED) and fingerprints[BUNDLED] == self.fingerprints.get(BUNDLED)
        for name, now in fingerprints.items():
            before = self.fingerprints.get(name, now)
            if name.startswith(BITWISE):
                if before != now and self.checkpoint:
                    text = f"for the bits of train.bitwise, {name.removeprefix(BITWISE)}: {before} -> {now}"
                    yield Difference(name, text, "explicit")
            elif not (is_same(before, now) or name == BUNDLED or (name == SCRIPT and is_upgrade)):
                prefix = next(filter(name.startswith, kinds))
                text, change = kinds[prefix]
                yield Difference(name, text.format(name.removeprefix(prefix)), change)

    def check_unfinished(self) -> None:
        """Raises `Finished` if the run in the folder has already done all that the recipe asks."""
        if self.is_explicit or not self.record.get("finished"):
            return
        if all(self.record["recipe"].get(f"train.{name}") == getattr(self.config.train, name) for name in _LIMITS):
            self.as_it_finished()
        if self.checkpoint is None:
            raise UserError(f"{self.folder} holds a finished run with no checkpoint to go on from: {FRESH_START}.")

    def as_it_finished(self) -> Config:
        """For a finished run with no step left, returns the config with its limits, if it has yet to be exported."""
        options, recipe = self.options, self.record["recipe"]
        has_export = recipe["train.checkpoint.save_hf_weights"] and (self.folder / "model").exists()
        has_export &= options.export_dtype == recipe["train.checkpoint.export_dtype"]
        has_export &= options.keep_best in (None, recipe.get("train.checkpoint.keep_best"))
        if has_export or not options.save_hf_weights:
            stopped_early = self.record.get("stopped_early")
            cause = " It stopped early: to train on, raise train.early_stopping_patience." if stopped_early else ""
            log.info(f"The run in {self.folder} is finished.{cause}")
            raise Finished
        config = copy.deepcopy(self.config)
        for name in _LIMITS:
            setattr(config.train, name, recipe.get(f"train.{name}"))
        return config


def _frozen_texts(lr_scales: list[str]) -> set[str]:
    return {scale.text for scale in parse_lr_scales(lr_scales) if scale.factor == 0}


def take_fingerprints(
    config: Config, corpus: Corpus, reference: ModelConfig | None, earlier: dict[str, str], world: World
) -> dict[str, str]:
    """Identifies the models, data and code by their content, so that moving them is no change. All ranks call this."""

    def of_models() -> dict[str, str]:
        found = {"model": fingerprint_model(config.model), REFERENCE: fingerprint_model(reference) if reference else ""}
        for _, entry in named_models(config):
            with suppress(UserError):  # loading it will say what is wrong
                found[CODE + entry] = fingerprint_model(ModelConfig(model_path=entry))
        if config.train.checkpoint.load_path != "auto":
            found |= _fingerprint_origin(config.train.checkpoint.load_path, earlier)
        return found

    fingerprints = world.on_main(of_models) | {"task": config.task} | corpus.fingerprints()
    if config.named_code():
        from isotrain.common.options.named_code import fingerprint_named

        with world.sync_errors():
            fingerprints |= {CODE + place: digest for place, digest in fingerprint_named(config.named_code()).items()}
    if config.train.bitwise:
        from isotrain.parallel.options.bitwise import conditions

        fingerprints |= {BITWISE + name: text for name, text in (versions() | conditions(config, world.device)).items()}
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


def named_models(config: Config) -> list[tuple[str, str]]:
    """Returns the models that a task names among other things, as RL does among its rewards, each with its key."""

    def is_model(entry: str) -> bool:
        return os.path.isdir(locate(entry)) or ("/" in entry and not entry.endswith(".py") and is_hub_name(entry))

    return [(key, entry) for key, entries in config.named_models().items() for entry in filter(is_model, entries)]


def fingerprint_user_code(earlier: Iterable[str] = ()) -> dict[str, str]:
    """Returns the fingerprints of the script and of what it has imported, given the names of an earlier launch's."""
    module = CODE + "the module "
    digests = fingerprint_imports(name.removeprefix(module) for name in earlier if name.startswith(module))
    fingerprints = {}
    if "__main__" in digests:
        script = imported_code()["__main__"]
        bundled = _ROOT / "tasks" / script.name
        is_bundled = bundled.is_file() and bundled.read_bytes() == script.read_bytes()
        fingerprints = {SCRIPT: digests.pop("__main__"), BUNDLED: script.name if is_bundled else ""}
    return fingerprints | {module + name: digest for name, digest in digests.items()}


def versions() -> dict[str, str]:
    """Returns the versions of Python, and of those installed packages that can change a result."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for package in _PACKAGES + (_GPU_PACKAGES if torch.version.cuda else ()):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def provenance_of(corpus: Corpus, model_commits: dict[str, str]) -> dict[str, Any]:
    """Returns the script, the versions, and the commits: isotrain's if git or pip knows it, and those on the hub."""
    commits = {}
    with suppress(OSError, KeyError, subprocess.SubprocessError, importlib.metadata.PackageNotFoundError):
        if (_ROOT / ".git").exists():
            words = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
            done = subprocess.run(words, cwd=_ROOT, capture_output=True, text=True, check=True, timeout=10)
            commits["isotrain"] = done.stdout.strip()
        else:
            origin = json.loads(importlib.metadata.distribution("isotrain").read_text("direct_url.json") or "{}")
            commits["isotrain"] = origin["vcs_info"]["commit_id"]
    for manifest in [*corpus.sources, *corpus.eval_sets.values()]:
        for container in manifest.containers:
            if container.file.url.startswith("hf://") and container.file.version:
                commits["/".join(container.file.url.split("/")[:5])] = container.file.version
    script = str(imported_code().get("__main__", ""))
    return {"script": script, "versions": versions(), "commits": commits | model_commits}
