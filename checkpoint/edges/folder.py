"""A run's folder: the lock that keeps other jobs out, the record in run.json, and clearing earlier results."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.checkpoint.edges.files import discard, holds_something, remove, replace_file
from isotrain.checkpoint.edges.format import Checkpoint, discard_checkpoint, list_checkpoints
from isotrain.checkpoint.edges.lock import FolderLock
from isotrain.common.errors import UserError, writing
from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config
from isotrain.configs.schema import CheckpointConfig, Config

FRESH_START = "choose another train.checkpoint.output_dir, or set train.checkpoint.overwrite to delete what is there"
METRICS, COMPLETIONS, SAMPLES = "metrics.jsonl", "completions.jsonl", "samples.jsonl"
_EXPORTS = ("model", "adapter")
_STALE = ("model.stale", "adapter.stale")
_RESULTS = (METRICS, COMPLETIONS, "checkpoints", *_EXPORTS, *_STALE, "runs", "trace.json")
_EXPORTED = ".exported"  # has a line for each file that an export of this folder has written


class RunFolder:
    """The folder that a run writes to. Only the first rank locks it and changes it."""

    def __init__(self, path: Path, options: CheckpointConfig, writes_samples: bool = False) -> None:
        self.path = path
        self.results = list(_RESULTS)  # the names of what a run may replace
        if writes_samples or read_record(path).get("has_samples"):  # otherwise a file of that name is the user's own
            self.results.append(SAMPLES)
        self.options = options
        self.checkpoints = path / "checkpoints"
        self.record: dict[str, Any] = {}  # the content of run.json
        self._lock = FolderLock(path)
        self._record_path = path.absolute() / "run.json"
        self._has_recorded = False

    def lock(self, wait_seconds: float) -> None:
        """Makes the folder if need be, and keeps other jobs out of it."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(wait_seconds)

    def unlock(self) -> None:
        self._lock.release()

    def check_still_ours(self) -> None:
        """Raises if another job has taken the folder over, or if it has been removed, moved or emptied."""
        if self._lock.is_taken_over():
            raise UserError(
                f"Another job has taken {self.path} over, so this one stops and writes no more there. "
                "To run both, give each its own train.checkpoint.output_dir."
            )
        # Another error is for the next write to report, since it may pass.
        with suppress(OSError):
            if self._has_recorded and not self._record_path.exists():
                raise UserError(
                    f"{self.path}, or the run.json in it, was removed or moved during the run, so the run stops. "
                    "To go on from its checkpoints, put it back or name its new place in train.checkpoint.output_dir."
                )

    def read_record(self) -> dict[str, Any]:
        """Returns the earlier run's run.json, or nothing if that run left no results or they are to be overwritten."""
        if self.options.overwrite and self.options.load_path == "auto":
            return {}
        results = [name for name in self.results if holds_something(self.path / name)]
        record = read_record(self.path)
        if not record:
            self._refuse_foreign_results(results)
        if results in ([], ["runs"]):  # TensorBoard makes its folder before the first step
            return {}
        return record

    def _refuse_foreign_results(self, results: list[str]) -> None:
        """Protects the files of a folder that has neither a run.json nor a checkpoint."""
        if (self.path / "config.yaml").exists():
            results = [*results, "config.yaml"]
        if results and not list_checkpoints(self.checkpoints) and not self.options.overwrite:
            raise UserError(f"{self.path} already holds {results[0]}, and no run to resume: {FRESH_START}.")

    def start_new_record(self) -> None:
        """Forgets the earlier run's record, though its run.json stays until the next update."""
        self.record = _new_record()

    def update_record(self, **values: Any) -> None:
        self.check_still_ours()
        self.record = _new_record() | self.record | values
        with writing(self.path):
            replace_file(self.path / "run.json", json.dumps(self.record, indent=1))
        self._has_recorded = True

    def record_start(self, config: Config, step: int, fingerprints: dict[str, str], provenance: dict[str, Any]) -> None:
        """Writes run.json and config.yaml for a run that begins. The `provenance` of earlier launches is kept too."""
        earlier = {name: self.record[name] for name in provenance if name in self.record}
        if earlier and earlier != provenance:
            self.record["earlier_launches"] = [*self.record.get("earlier_launches", []), earlier]
        self.record |= provenance
        if config.train.writes_samples:
            self.record["has_samples"] = True
        # Later steps will be trained again.
        self.record["evaluated"] = {
            at: best for at, best in self.record.get("evaluated", {}).items() if int(at) <= step
        }
        self.update_record(recipe=redact(values_of(config)), fingerprints=fingerprints, finished=False)
        path = self.path / "config.yaml"
        with writing(self.path):
            is_the_recipe = path.exists() and os.path.isfile(config.recipe_path) and path.samefile(config.recipe_path)
            replace_file(path, dump_config(config, path.read_text(errors="replace") if is_the_recipe else ""))

    def clear(self, resumed: Checkpoint | None, damaged: list[Path]) -> None:
        """Sets damaged checkpoints and earlier exports aside. With `overwrite`, it deletes old results."""
        self.check_still_ours()
        with writing(self.path):
            for folder in damaged:
                if holds_something(folder):
                    folder.rename(folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}"))
                else:
                    remove(folder)
            for partial in [*self.checkpoints.glob(".global_step_*"), *self.path.glob(".*.deleted")]:
                with suppress(OSError):  # NFS holds on to a file that is open
                    remove(partial)
            for name, stale in zip(_EXPORTS, _STALE, strict=True):
                if os.path.lexists(self.path / name):
                    self._discard_export(stale)
                    (self.path / name).rename(self.path / stale)
            if self.options.overwrite:
                self._overwrite(resumed)

    def _overwrite(self, resumed: Checkpoint | None) -> None:
        """Deletes all results, or for a run that goes back to a checkpoint in this folder, those that came later."""
        goes_back = resumed and resumed.folder.resolve().parent == self.checkpoints.resolve()
        for step, path in reversed(list_checkpoints(self.checkpoints).items()):
            if not (resumed and goes_back) or step > resumed.state.step:
                discard_checkpoint(path)
        self.discard_stale_exports()
        if not goes_back:
            discard(self.path / "runs", lambda path: path.name.startswith("events.out.tfevents."))
            for name in {METRICS, COMPLETIONS, SAMPLES, "trace.json"}.intersection(self.results):
                (self.path / name).unlink(missing_ok=True)

    def discard_stale_exports(self) -> None:
        for name in _STALE:
            self._discard_export(name)

    def _discard_export(self, name: str) -> None:
        written = (self.path / _EXPORTED).read_text().splitlines() if (self.path / _EXPORTED).exists() else []
        discard(self.path / name, lambda path: _stamp(path) in written)


def note_export(partial: Path) -> None:
    """Notes an export's files, to tell them later from those that a user has added or edited."""
    with open(partial.with_name(_EXPORTED), "a") as stream:
        stream.write("".join(f"\n{_stamp(path)}" for path in partial.rglob("*")))


def _stamp(path: Path) -> str:
    return f"{path.name!a} {path.lstat().st_size} {path.lstat().st_mtime_ns}"


def read_record(folder: Path) -> dict[str, Any]:
    """Returns the content of a run's run.json, or nothing if it can't be read."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "run.json").read_bytes()))
    return {}


def _new_record() -> dict[str, Any]:
    return {"id": uuid.uuid4().hex[:12]}


def check_inputs(config: Config, folder: RunFolder) -> None:
    """Refuses a run that would replace one of its own inputs, or apply an adapter to the model it is merged into."""
    results = [_real_path(str(folder.path / name)) for name in folder.results]
    for path in _input_paths(config):
        if any(_real_path(path).is_relative_to(result) for result in results):
            raise UserError(
                f"This run would replace its own source, {path}. Choose another train.checkpoint.output_dir."
            )

    adapter = config.model.lora.adapter_path
    if adapter:
        adapters_run = _real_path(adapter).parent
        if (adapters_run / "run.json").exists() and _real_path(config.model.source) == adapters_run / "model":
            raise UserError(
                f"{config.model.source} has {adapter} merged in, so it would apply twice. Name the adapter's base "
                "model in model.model_path, or leave model.lora.adapter_path out."
            )


def _input_paths(config: Config) -> list[str]:
    """Returns the values of the keys that can name a file or folder to read."""
    values = []
    for name, value in values_of(config).items():
        if name.endswith(("_path", ".rewards", ".tools", ".chat_template")) and not name.endswith("load_path"):
            values += value if isinstance(value, list) else [value]
    # A user's own key may have such a name and hold something else, as `use_fast_path` would.
    return [value for value in values if value and isinstance(value, str)]


def _real_path(path: str) -> Path:
    return Path(os.path.realpath(locate(path)))
