"""A run's folder: claiming it, deciding where the run starts, and saving to it."""

import datetime
import fcntl
import json
import logging
import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from isotrain.checkpoint.changes import FRESH_START, check_resume, differences
from isotrain.checkpoint.export import Assets, build_assets, export_adapter, export_model
from isotrain.checkpoint.files import remove, replace_file
from isotrain.checkpoint.format import (
    ASSETS,
    FORMAT_VERSION,
    STATE,
    Checkpoint,
    Damaged,
    RunState,
    Tensors,
    list_checkpoints,
    read_checkpoint,
    saved_tensors,
)
from isotrain.checkpoint.saver import Saver
from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import UserError, writing
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config, locate
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.corpus import Corpus
from isotrain.modeling.hf_config import HFConfig
from isotrain.modeling.meta_model import HFModel, stored_tensors
from isotrain.modeling.weights import fingerprint_model, starting_weights
from isotrain.parallel.sharding import full_tensor
from isotrain.parallel.world import Finished, World

log = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 5.0  # for the ranks of a job that was just ended to go
_RESULTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model", "adapter", "runs", "trace.json")
_LENGTH_KEYS = ("train.max_steps", "train.num_train_epochs", "train.checkpoint.save_hf_weights")


class Run:
    """Nothing in the folder changes before `begin`, so a run that fails to start costs nothing."""

    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world, self.options = config, world, config.train.checkpoint
        self.folder = Path(self.options.output_dir).expanduser()
        self.lock: IO[str] | None = None
        self.record: dict[str, Any] = world.on_main(self._claim)  # run.json, as the run before left it
        self.damaged: list[Path] = []
        self.is_explicit = False
        self.checkpoint = self._choose_checkpoint()
        self.state = self.checkpoint.state if self.checkpoint else RunState()
        if self.is_explicit and self.options.reset_data:
            self.state = RunState(self.state.step)
        self.earlier = self.checkpoint.recipe if self.checkpoint else self.record.get("recipe", {})
        if config.data.template_date is None:
            today = world.on_main(lambda: datetime.date.today().isoformat())
            config.data.template_date = self.earlier.get("data.template_date") or today
        self.fingerprints: dict[str, str] = {}
        self.assets: Assets = {}
        self.saver = Saver(self.folder / "checkpoints", self.options, world)

    def _claim(self) -> dict[str, Any]:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = _lock(self.folder)
        _check_sources(self.config, self.folder)
        used = [name for name in _RESULTS if _holds_something(self.folder / name)]
        if self.options.overwrite and self.options.load_path == "auto":
            return {}
        try:
            record: dict[str, Any] = json.loads((self.folder / "run.json").read_bytes())
            return record if set(used) - {"runs"} else {}
        except (OSError, ValueError):
            used += ["config.yaml"] if (self.folder / "config.yaml").exists() else []
            if used and not list_checkpoints(self.folder / "checkpoints") and not self.options.overwrite:
                raise UserError(
                    f"{self.folder} already holds {used[0]}, and no run to resume: {FRESH_START}."
                ) from None
            return {}

    def _choose_checkpoint(self) -> Checkpoint | None:
        options = self.options
        own = self.world.on_main(lambda: list_checkpoints(self.folder / "checkpoints"))
        newest = None
        for folder in reversed(own.values()) if not options.overwrite else ():
            try:
                newest = read_checkpoint(folder, self.world)
                break
            except Damaged as damage:
                log.warning(f"{damage} Falling back to the one before.")
                self.damaged.append(folder)
        if options.load_path == "auto":
            if not newest and any(map(_holds_something, self.damaged)):
                raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or {FRESH_START}.")
            return newest
        # A job that began from `load_path` and was requeued goes on from its own checkpoints.
        if newest and newest.recipe["train.checkpoint.load_path"] == options.load_path:
            return newest

        folder = Path(options.load_path).expanduser()
        if not any((folder / name).exists() for name in (STATE, "checksums.json")):
            inside = list_checkpoints(folder / "checkpoints") or list_checkpoints(folder)
            hint = (
                f"Did you mean {inside[max(inside)]}?" if inside else "Name a folder like checkpoints/global_step_500."
            )
            raise UserError(f"train.checkpoint.load_path: {folder} is not a checkpoint. {hint}")
        self.is_explicit = True
        is_newest = newest is not None and folder.resolve() == newest.folder.resolve()
        began_there = (
            not newest and self.record.get("recipe", {}).get("train.checkpoint.load_path") == options.load_path
        )
        if (self.record or newest) and not (is_newest or began_there or options.overwrite):
            raise UserError(f"{self.folder} holds results that going on from {folder} would replace: {FRESH_START}.")
        return newest if is_newest else read_checkpoint(folder, self.world)

    def check(self, corpus: Corpus, reference: ModelConfig | None = None) -> None:
        """Compare with the earlier run, before the model loads."""
        models = {"model": self.config.model, "reference model": reference}
        self.fingerprints = self.world.on_main(
            lambda: {name: fingerprint_model(x) if x else "" for name, x in models.items()}
        )
        self.fingerprints |= {"task": self.config.task} | corpus.fingerprints()
        if len(set(map(str, self.world.gather(self.fingerprints)))) > 1:
            raise UserError("The ranks see different data or tokenizer files. Give every node the same ones.")
        stored = self.checkpoint.fingerprints if self.checkpoint else self.record.get("fingerprints", {})
        found = differences(self.config, self.fingerprints, self.earlier, stored) if self.earlier else []
        changed = "; ".join(difference.text for difference in found if difference.change != "free")
        if self.checkpoint:
            check_resume(found, self.checkpoint.folder, self.is_explicit, self.is_explicit and self.options.reset_data)
        elif changed:
            raise UserError(f"{self.folder} holds a run with another recipe ({changed}): {FRESH_START}.")
        if self.record.get("finished") and not self.is_explicit:
            values = values_of(self.config)
            is_same = all(self.record["recipe"][name] == values[name] for name in _LENGTH_KEYS)
            if is_same and ((self.folder / "model").exists() or not self.options.save_hf_weights):
                log.info(
                    f"The run in {self.folder} is finished. To train on, raise train.max_steps or num_train_epochs."
                )
                raise Finished
            if not self.checkpoint:
                raise UserError(f"{self.folder} holds a finished run with no checkpoint to go on from: {FRESH_START}.")

    def restore(self, lm: HFModel, optimizer_state: dict[str, Tensor]) -> None:
        if self.checkpoint:
            log.info(f"Resuming from {self.checkpoint.folder}.")
            with self.world.sync_errors():
                Tensors(self.checkpoint.folder).fill(saved_tensors(lm, optimizer_state), is_all=True)
        elif self.record:
            log.info(f"The run in {self.folder} stopped before its first checkpoint, so it starts again.")

    @renamed_argument("architecture", "hf_config")
    def begin(self, lm: HFModel, hf_config: HFConfig, corpus: Corpus) -> None:
        """From here on the folder is this run's."""

        def prepare() -> Assets:
            assets = build_assets(lm, hf_config, self.config.model, corpus.tokenizer, corpus.stop_ids)
            with writing(self.folder):
                self._clear()
                self.update_record(recipe=values_of(self.config), fingerprints=self.fingerprints, finished=False)
                replace_file(self.folder / "config.yaml", dump_config(self.config))
            return assets

        with self.world.sync_errors():
            self.assets = prepare() if self.world.is_main else {}

    def _clear(self) -> None:
        checkpoints = self.folder / "checkpoints"
        for folder in filter(_holds_something, self.damaged):  # out of the way, but kept
            folder.rename(folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}"))
        doomed = [*checkpoints.glob(".global_step_*"), *self.damaged]
        if self.options.overwrite:
            if self.checkpoint and self.checkpoint.folder.resolve().parent == checkpoints.resolve():
                doomed += [path for step, path in list_checkpoints(checkpoints).items() if step > self.state.step]
                doomed += [self.folder / "model", self.folder / "adapter"]
            else:
                doomed += [self.folder / name for name in _RESULTS]
            self.record = {}
        for path in doomed:
            remove(path)

    def update_record(self, **values: Any) -> None:
        """run.json, which only the first rank writes."""
        self.record = {"id": uuid.uuid4().hex[:12]} | self.record | values
        replace_file(self.folder / "run.json", json.dumps(self.record, indent=1))

    def save(self, lm: HFModel, optimizer_state: dict[str, Tensor], lanes: Sequence[Any], is_last: bool) -> None:
        """`lanes` are the states of this rank's lanes, or none if another rank has the same ones."""
        self.state.lanes = [lane for part in self.world.gather(list(lanes)) for lane in part]
        stored = {
            "format_version": FORMAT_VERSION,
            "recipe": values_of(self.config),
            "fingerprints": self.fingerprints,
            "state": self.state.to_json(),
        }
        files = {f"{ASSETS}/{name}": content for name, content in self.assets.items()}
        files[STATE] = json.dumps(stored).encode() if self.world.is_main else b""
        self.saver.save(self.state.step, saved_tensors(lm, optimizer_state), files, is_last)

    def finish(self, lm: HFModel) -> None:
        """Export, and mark the run as finished."""
        tensors, is_main = stored_tensors(lm), self.world.is_main

        # Frozen weights are read from the source again, since those in memory may be rounded to bf16.
        frozen = [name for name, parameter in lm.named_parameters() if not parameter.requires_grad]
        with self.world.sync_errors():
            stored = starting_weights(lm, self.config.model, frozen, self.config.train.seed) if frozen else {}

        def read(name: str) -> Tensor:
            return stored[name]()[...] if name in stored else full_tensor(tensors[name])

        if self.options.save_hf_weights:
            if self.config.model.lora.enable:
                with self.world.sync_errors():
                    export_adapter(self.folder / "adapter" if is_main else None, lm, read, self.assets)
            with self.world.sync_errors():
                folder = self.folder / "model" if is_main else None
                export_model(
                    folder, lm, read, self.assets, self.options.export_dtype, self.config.model.trust_remote_code
                )
            log.info(f"Exported the model to {self.folder / 'model'}.")
        elif (self.folder / "model").exists():
            log.warning(f"{self.folder / 'model'} is from an earlier step. `isotrain export` gives the newest.")
        with self.world.sync_errors(), writing(self.folder):
            if is_main:
                self.update_record(finished=True)


def _check_sources(config: Config, folder: Path) -> None:
    def place(path: str) -> Path:
        return Path(os.path.realpath(locate(path)))

    results = [place(str(folder / name)) for name in _RESULTS]
    for name, value in values_of(config).items():
        if value and name.endswith(("_path", ".rewards", ".chat_template")) and not name.endswith("load_path"):
            for path in value if isinstance(value, list) else [value]:
                if any(map(place(path).is_relative_to, results)):
                    raise UserError(
                        f"This run would replace its own source, {path}. Choose another train.checkpoint.output_dir."
                    )
    if adapter := config.model.lora.adapter_path:
        run = place(adapter).parent
        if (run / "run.json").exists() and place(config.model.source) == run / "model":
            raise UserError(
                f"{config.model.source} has {adapter} merged in, so it would apply twice. Name the adapter's base "
                "model in model.model_path, or leave model.lora.adapter_path out."
            )


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(not entry.name.startswith(".") for entry in path.iterdir())
    return path.exists() and path.stat().st_size > 0


def _lock(folder: Path) -> IO[str]:
    """The kernel drops the lock when this process ends, however it ends."""
    stream = open(folder / ".lock", "a")  # noqa: SIM115
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Another job is running in {folder}. Wait for it, or choose another train.checkpoint.output_dir."
                ) from None
            time.sleep(0.1)
            continue
        except OSError as error:
            log.warning(f"Can't lock {folder} ({os.strerror(error.errno or 0)}): make sure that no other job uses it.")
        return stream
