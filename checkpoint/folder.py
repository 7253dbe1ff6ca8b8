"""A run's folder: the lock that keeps other jobs out, the record in run.json, and clearing earlier results."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.checkpoint.files import holds_something, remove, replace_file
from isotrain.checkpoint.format import Checkpoint, list_checkpoints
from isotrain.checkpoint.lock import FolderLock
from isotrain.configs.errors import UserError, writing
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config
from isotrain.configs.recipes import locate
from isotrain.configs.schema import CheckpointConfig, Config
from isotrain.configs.secrets import redact

FRESH_START = "choose another train.checkpoint.output_dir, or set train.checkpoint.overwrite to delete what is there"
SAMPLES = "samples.jsonl"
_RESULTS = ("metrics.jsonl", "completions.jsonl", "checkpoints", "model", "adapter", "runs", "trace.json")


class RunFolder:
    """The folder that a run writes to. Only the first rank locks it and changes it."""

    def __init__(self, path: Path, options: CheckpointConfig, writes_samples: bool = False) -> None:
        self.path = path
        self.results = list(_RESULTS)  # the names of what a run may replace
        if writes_samples or _has_written_samples(path):  # otherwise a file of that name is the user's own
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
        try:
            record: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
        except (OSError, ValueError):
            self._refuse_foreign_results(results)
            return {}
        if results in ([], ["runs"]):  # TensorBoard makes its folder before the first step
            return {}
        return record

    def _refuse_foreign_results(self, results: list[str]) -> None:
        """Protects the files of a folder that has neither a run.json nor a checkpoint."""
        if (self.path / "config.yaml").exists():
            results = [*results, "config.yaml"]
        if results and not list_checkpoints(self.checkpoints) and not self.options.overwrite:
            raise UserError(f"{self.path} already holds {results[0]}, and no run to resume: {FRESH_START}.") from None

    def start_new_record(self) -> None:
        """Forgets the earlier run's record, though its run.json stays until the next update."""
        self.record = _new_record()

    def update_record(self, **values: Any) -> None:
        self.check_still_ours()
        self.record = _new_record() | self.record | values
        with writing(self.path):
            replace_file(self.path / "run.json", json.dumps(self.record, indent=1))
        self._has_recorded = True

    def record_start(self, config: Config, fingerprints: dict[str, str], provenance: dict[str, Any]) -> None:
        """Writes run.json and config.yaml for a run that begins. The `provenance` of earlier launches is kept too."""
        earlier = {name: self.record[name] for name in provenance if name in self.record}
        if earlier and earlier != provenance:
            self.record["earlier_launches"] = [*self.record.get("earlier_launches", []), earlier]
        self.record |= provenance
        if config.train.writes_samples:
            self.record["has_samples"] = True
        self.update_record(recipe=redact(values_of(config)), fingerprints=fingerprints, finished=False)
        with writing(self.path):
            replace_file(self.path / "config.yaml", dump_config(config))

    def clear(self, resumed: Checkpoint | None, damaged: list[Path]) -> None:
        """Sets damaged checkpoints aside and deletes half-written ones. With `overwrite`, it deletes old results."""
        self.check_still_ours()
        with writing(self.path):
            for folder in damaged:
                if holds_something(folder):
                    folder.rename(folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}"))
                else:
                    remove(folder)
            for partial in list(self.checkpoints.glob(".global_step_*")):
                remove(partial)
            if self.options.overwrite:
                for path in self._overwritten(resumed):
                    remove(path)

    def _overwritten(self, resumed: Checkpoint | None) -> list[Path]:
        """Returns all results, or for a run that goes back to a checkpoint in this folder, those that came later."""
        if resumed is None or resumed.folder.resolve().parent != self.checkpoints.resolve():
            return [self.path / name for name in self.results]
        later = [path for step, path in list_checkpoints(self.checkpoints).items() if step > resumed.state.step]
        return [*later, self.path / "model", self.path / "adapter"]


def _has_written_samples(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads((folder / "run.json").read_bytes())["has_samples"])
    return False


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
