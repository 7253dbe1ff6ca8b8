"""A run's folder: the lock that keeps other jobs out, the record in run.json, and clearing earlier results."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from isotrain.checkpoint.edges.files import discard, holds_something, remove, replace_file
from isotrain.checkpoint.edges.state import Checkpoint
from isotrain.checkpoint.store import discard_checkpoint, list_checkpoints
from isotrain.common.errors import UserError, reason, writing
from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config
from isotrain.configs.schema import Config

log = logging.getLogger(__name__)

FRESH_START = "choose another train.checkpoint.output_dir, or set train.checkpoint.overwrite to delete what is there"
METRICS, COMPLETIONS, SAMPLES = "metrics.jsonl", "completions.jsonl", "samples.jsonl"
_STALE = {"model": "model.stale", "adapter": "adapter.stale"}  # what an export is called once its run has gone on
_RESULTS = (METRICS, COMPLETIONS, "checkpoints", *_STALE, *_STALE.values(), "runs", "trace.json")
_EXPORTED = ".exported"  # has a line for each file that an export of this folder has written

WAIT_SECONDS = 5.0  # for a lock: long enough for the ranks of a job that was just ended to go
HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 45.0  # longer than a busy file system usually keeps a live job from writing


class FolderLock:
    """Takes the file `.lock` in a folder, in a way that a job on a dead node can't hold on to.

    The kernel drops an flock however its process ends, but a shared file system may keep one long after its node has
    died, or not show it to other nodes. So the holder keeps writing a count into the file, and a lock whose count
    stands still is replaced. No clocks of different machines are compared.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute() / ".lock"
        self._file = self._acquire(folder)
        self._write_beat(0)
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="lock", daemon=True)
        self._heartbeat.start()

    def _acquire(self, folder: Path) -> FileIO:
        began = silent_since = time.monotonic()
        last_beat = None
        while True:
            file = FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+")  # anew, so that NFS asks the server
            failure = None
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                failure = error
            is_held, beat, now = isinstance(failure, BlockingIOError), file.readall(), time.monotonic()
            if not is_held and not beat:
                if failure:
                    log.warning(f"Can't lock {folder} ({reason(failure)}): make sure that no other job uses it.")
                return file
            with file:
                holder = beat.partition(b"\n")[0][:200].decode(errors="replace") or "one that doesn't name itself"
                if last_beat is None and is_held:
                    log.info(f"{folder} is locked by {holder}. Waiting up to {STALE_SECONDS:.0f} s.")
                if not beat or last_beat not in (None, beat):  # a holder that writes no count is taken to live
                    silent_since = now
                last_beat = beat
                if silent_since - began > WAIT_SECONDS:
                    raise UserError(
                        f"Another job is running in {folder} ({holder}). "
                        "Wait for it, or choose another train.checkpoint.output_dir."
                    )
                was_killed = not failure and holder.endswith(f" on {socket.gethostname()}")
                if was_killed or now - silent_since > (STALE_SECONDS if is_held else 3 * HEARTBEAT_SECONDS):
                    if is_held:
                        log.warning(f"Taking {folder} over from a job that has gone silent ({holder}).")
                    self.path.unlink(missing_ok=True)  # if it does come back, a new file tells it to stop
            time.sleep(0.05)

    def _keep_beating(self) -> None:
        count = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            count += 1
            self._write_beat(count)

    def _write_beat(self, count: int) -> None:
        with suppress(OSError):  # a full disk is for the run's own writes to report
            os.pwrite(self._file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n{count}\n".encode(), 0)
            os.fsync(self._file.fileno())

    def is_taken_over(self) -> bool:
        """Returns whether another job's lock has taken the place of this one."""
        try:
            current = self.path.stat()
        except OSError:
            return False
        try:
            return not self._file.closed and not os.path.samestat(current, os.fstat(self._file.fileno()))
        except OSError as error:  # NFS forgets a file that another node has deleted
            return error.errno == errno.ESTALE

    def close(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(OSError), self._file as file:
            file.truncate(0)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing isn't enough while a forked child has the file open


class RunFolder:
    """The folder that a run writes to. Only the first rank claims it and changes it."""

    def __init__(self, config: Config) -> None:
        self.options = config.train.checkpoint
        self.path = Path(self.options.output_dir).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.results = list(_RESULTS)  # the names of what a run may replace
        if config.train.writes_samples or read_record(self.path).get("has_samples"):  # or else it is the user's file
            self.results.append(SAMPLES)
        self.record: dict[str, Any] = {}  # the content of run.json
        self._record_path = self.path.absolute() / "run.json"
        self._has_recorded = False
        self._lock: FolderLock | None = None

    def claim(self, config: Config) -> dict[str, Any]:
        """Locks the folder. Returns the earlier run's record, unless it left no results or is to be overwritten."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path)
        self._check_inputs(config)
        record, checkpoints = read_record(self.path), list(list_checkpoints(self.checkpoints).values())
        results = [name for name in self.results if holds_something(self.path / name)]
        foreign = [*results, "config.yaml"] if (self.path / "config.yaml").exists() else results
        if foreign and not (record or checkpoints or self.options.overwrite):
            raise UserError(f"{self.path} already holds {foreign[0]}, and no run to resume: {FRESH_START}.")
        if results in ([], ["runs"]) or (self.options.overwrite and self.options.load_path == "auto"):
            record = {}  # TensorBoard makes its folder before the first step

        has_trained = checkpoints or "model" in results or record.get("recipe", {}).get("train.max_steps", 0) != 0
        if config.train.only_evaluates and has_trained:  # it would replace that run's recipe and metrics
            newest = f", and add --train.checkpoint.load_path {checkpoints[-1]}" if checkpoints else ""
            raise UserError(
                f"train.max_steps 0 only evaluates, and {self.path} holds a run that has trained. "
                f"Choose another train.checkpoint.output_dir{newest}."
            )
        return record

    def _check_inputs(self, config: Config) -> None:
        results = [os.path.realpath(self.path / name) for name in self.results]
        values = values_of(config)
        values = {name: values[name] for name in values if name.endswith(("_path", ".chat_template"))}
        del values["train.checkpoint.load_path"]
        for value in (values | config.named_code()).values():
            for path in value if isinstance(value, list) else [value]:
                is_path = path and isinstance(path, str)  # which a user's own `use_fast_path` would not be
                if is_path and any(map(Path(os.path.realpath(locate(path))).is_relative_to, results)):
                    raise UserError(
                        f"This run would replace its own source, {path}. Choose another train.checkpoint.output_dir."
                    )

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def check_still_ours(self) -> None:
        """Raises if another job has taken the folder over, or if it has been removed, moved or emptied."""
        if self._lock and self._lock.is_taken_over():
            raise UserError(f"Another job has taken {self.path} over, so this one stops and writes no more there.")
        with suppress(OSError):  # another error is for the next write to report, since it may pass
            if self._has_recorded and not self._record_path.exists():
                raise UserError(f"{self.path}, or the run.json in it, was removed or moved during the run.")

    def start_new_record(self) -> None:
        """Forgets the earlier run's record, though its run.json stays until the next update."""
        self.record = {"id": uuid.uuid4().hex[:12]}

    def update_record(self, **values: Any) -> None:
        self.check_still_ours()
        self.record = {"id": uuid.uuid4().hex[:12]} | self.record | values
        with writing(self.path):
            replace_file(self._record_path, json.dumps(self.record, indent=1))
        self._has_recorded = True

    def record_start(self, config: Config, step: int, fingerprints: dict[str, str], provenance: dict[str, Any]) -> None:
        """Writes run.json and config.yaml for a run that begins. The `provenance` of earlier launches is kept too."""
        earlier = {name: self.record[name] for name in provenance if name in self.record}
        if earlier and earlier != provenance:
            self.record["earlier_launches"] = [*self.record.get("earlier_launches", []), earlier]
        if config.train.writes_samples:
            self.record["has_samples"] = True
        evaluated = {at: best for at, best in self.record.get("evaluated", {}).items() if int(at) <= step}
        recipe = redact(values_of(config))
        self.update_record(**provenance, evaluated=evaluated, recipe=recipe, fingerprints=fingerprints, finished=False)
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
            for name, stale in _STALE.items():
                if os.path.lexists(self.path / name):
                    self.discard_stale_exports(stale)
                    (self.path / name).rename(self.path / stale)
            if self.options.overwrite:
                goes_back = resumed and resumed.folder.resolve().parent == self.checkpoints.resolve()
                self._delete_after(resumed.state.step if resumed and goes_back else 0)

    def _delete_after(self, last_step: int) -> None:
        """A run that goes back to one of the folder's checkpoints keeps the logs, which are cut back to that step."""
        for step, path in reversed(list_checkpoints(self.checkpoints).items()):
            if step > last_step:
                discard_checkpoint(path)
        self.discard_stale_exports()
        if not last_step:
            discard(self.path / "runs", lambda path: path.name.startswith("events.out.tfevents."))
            for name in {METRICS, COMPLETIONS, SAMPLES, "trace.json"}.intersection(self.results):
                (self.path / name).unlink(missing_ok=True)

    def discard_stale_exports(self, *names: str) -> None:
        written = (self.path / _EXPORTED).read_text().splitlines() if (self.path / _EXPORTED).exists() else []
        for name in names or _STALE.values():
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
