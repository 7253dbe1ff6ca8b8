"""A run and its folder through one launch: the lock, the record in run.json, the saves and the export."""

import dataclasses
import errno
import fcntl
import json
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.checkpoint.edges import files, resume
from isotrain.checkpoint.edges.assets import build_assets
from isotrain.checkpoint.edges.export import export_run
from isotrain.checkpoint.edges.state import ASSETS, read_checkpoint, saved_files, saved_tensors
from isotrain.checkpoint.store import Saver, folder_name, list_checkpoints
from isotrain.common.errors import UserError, keeping_log, reason, refuse_url, writing
from isotrain.common.hub_models import is_hub_name
from isotrain.common.metrics_file import read_record
from isotrain.common.secrets import redact
from isotrain.common.user_code import locate
from isotrain.configs.keys import values_of
from isotrain.configs.loader import dump_config
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.edges.corpus import EVAL_FILES, Corpus
from isotrain.data.order import Decisions
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import HFModel
from isotrain.modeling.model import Model
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

METRICS, COMPLETIONS, SAMPLES = "metrics.jsonl", "completions.jsonl", "samples.jsonl"
LOG = "isotrain.log"
_EXPORTS = ("model", "adapter")
_MODEL_KEYS = ("model.model_path", "model.config_path", "model.tokenizer_path", "model.lora.adapter_path")

WAIT_SECONDS = 5.0  # for a lock: long enough for the ranks of a job that was just ended to go
HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 45.0  # longer than a busy file system usually keeps a live job from writing


class FolderLock:
    """Takes the file `.lock` in a folder, in a way that a job on a dead node can't hold on to.

    The kernel drops an flock however its process ends, but a shared file system may keep one long after its node has
    died, or not show it to other nodes. So the holder keeps writing a count into the file, and a lock whose count
    stands still is replaced. No clocks of different machines are compared. filelock's leases won't do: they replace a
    stale file by exchanging two names, which NFS can't.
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
        self.folder = Path(self.options.output_dir).expanduser()
        self.checkpoints = self.folder / "checkpoints"
        self.record: dict[str, Any] = {}  # the content of run.json. Until a run begins, that is the earlier run's
        # Unless a run has written it, a file of that name is the user's own.
        self.has_samples = bool(config.train.writes_samples or read_record(self.folder).get("has_samples"))
        self._logs = [METRICS, COMPLETIONS, *([SAMPLES] if self.has_samples else [])]
        self._results = [*self._logs, "checkpoints", *_EXPORTS, "runs", "trace.json"]
        self._record_path = self.folder.absolute() / "run.json"
        self._has_recorded = False
        self._lock: FolderLock | None = None

    def _claim(self, config: Config, stack: ExitStack) -> dict[str, Any]:
        """Locks the folder. Returns the earlier run's record, unless it left no results or is to be overwritten."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = stack.enter_context(closing(FolderLock(self.folder)))
        self._check_inputs(config)
        record, checkpoints = read_record(self.folder), list(list_checkpoints(self.checkpoints).values())
        results = [name for name in self._results if files.holds_something(self.folder / name)]
        foreign = [*results, "config.yaml"] if (self.folder / "config.yaml").exists() else results
        if foreign and not (record or checkpoints or self.options.overwrite):
            raise UserError(f"{self.folder} already holds {foreign[0]}, and no run to resume: {resume.FRESH_START}.")
        if results in ([], ["runs"]) or (self.options.overwrite and self.options.load_path == "auto"):
            record = {}  # TensorBoard makes its folder before the first step

        has_trained = checkpoints or "model" in results or record.get("recipe", {}).get("train.max_steps", 0) != 0
        if config.train.only_evaluates and has_trained:  # it would replace that run's recipe and metrics
            newest = f", and add --train.checkpoint.load_path {checkpoints[-1]}" if checkpoints else ""
            raise UserError(
                f"train.max_steps 0 only evaluates, and {self.folder} holds a run that has trained. "
                f"Choose another train.checkpoint.output_dir{newest}."
            )
        return record

    def _check_inputs(self, config: Config) -> None:
        results = [os.path.realpath(self.folder / name) for name in self._results]
        values = {name: x for name, x in values_of(config).items() if name.endswith(("_path", ".chat_template"))}
        del values["train.checkpoint.load_path"]
        for value in (values | config.named_code()).values():
            for path in value if isinstance(value, list) else [value]:
                is_path = path and isinstance(path, str)  # which a user's own `use_fast_path` would not be
                if is_path and any(map(Path(os.path.realpath(locate(path))).is_relative_to, results)):
                    raise UserError(
                        f"This run would replace its own source, {path}. Choose another train.checkpoint.output_dir."
                    )

    def check_folder(self) -> None:
        """Raises on the first rank if another job has taken the folder over, or it was removed, moved or emptied."""
        if self._lock and self._lock.is_taken_over():
            raise UserError(f"Another job has taken {self.folder} over, so this one writes no more there.")
        with suppress(OSError):  # another error is for the next write to report, since it may pass
            if self._has_recorded and not self._record_path.exists():
                raise UserError(f"{self.folder}, or the run.json in it, was removed or moved during the run.")

    def update_record(self, **values: Any) -> None:
        """Writes values to run.json."""
        self.check_folder()
        self.record = {"id": uuid.uuid4().hex[:12]} | self.record | values
        with writing(self.folder):
            files.replace_file(self._record_path, json.dumps(self.record, indent=1))
        self._has_recorded = True

    def _set_results_aside(self, last_step: int) -> None:
        """Moves the earlier exports out of the way, and with `overwrite` all that came after `last_step`."""
        moved, copied = [self.folder / name for name in _EXPORTS], []
        if self.options.overwrite:
            moved += [path for step, path in reversed(list_checkpoints(self.checkpoints).items()) if step > last_step]
            copied = ["run.json", "config.yaml"]  # which may be this run's recipe
            if last_step:  # the logs go on, once they are cut back to that step
                copied += [*self._logs, LOG]
            else:
                moved += [self.folder / name for name in (*self._logs, LOG, "runs", "trace.json")]
        files.set_aside(moved, "replaced", [self.folder / name for name in copied])


class Run(RunFolder):
    """A training run. Every rank calls `check`, `restore`, `begin`, `save`, `finish` and `close`.

    Nothing in the folder changes before `take_over`, so a run that fails to start costs nothing. `run.config` is the
    recipe as it runs and is stored. `frozen_model_key` is the config key that holds a second model's path, if any.
    """

    def __init__(self, config: Config, world: World, frozen_model_key: str | None = None) -> None:
        refuse_url(config.train.checkpoint.output_dir, "train.checkpoint.output_dir")
        refuse_url(config.train.checkpoint.load_path, "train.checkpoint.load_path")
        super().__init__(config)
        self.world = world
        with ExitStack() as stack:
            if world.nodes > 1:
                from isotrain.checkpoint.options import nodes

                nodes.check_same_job(config, world)
            self.record = world.on_main(lambda: self._claim(config, stack))
            if world.nodes > 1:
                nodes.check_shared_folder(self.folder, world)
            stack.callback(world.stop_watching)
            self.saver = stack.enter_context(closing(Saver(self.checkpoints, self.options, world, self.check_folder)))
            world.set_timeout(config.train.timeout_minutes)  # the saver's group was the last to be made
            self._start = start = resume.Start(config, self.folder, self.record, world)
            self.config, self.checkpoint, self.state = start.config, start.checkpoint, start.state
            self.is_explicit, self.starts_folder = start.is_explicit, start.starts_folder
            self._commits = self._pin_hub_models(frozen_model_key, stack)
            self._resources = stack.pop_all()
        world.on_exit.callback(self.close)

        self.has_taken_over = False
        self.fingerprints: dict[str, str] = {}  # set by `check`
        self.measures_otherwise = False  # likewise: whether more than the `train` section has changed
        self._assets: files.Files = {}  # set by `begin`, on the first rank
        self._provenance: dict[str, Any] = {}  # likewise
        self._module_count = 0  # when the user's code was last fingerprinted

    def _pin_hub_models(self, frozen_model_key: str | None, stack: ExitStack) -> dict[str, str]:
        """Until the `stack` closes, a name on the hub means the first rank's commit. Returns those by name."""
        values = values_of(self.config)
        paths = [(key, values[key]) for key in (*_MODEL_KEYS, frozen_model_key) if key and values[key]]
        names = self.world.broadcast([x for x in paths + resume.named_models(self.config) if is_hub_name(x[1])])
        if not names:
            return {}
        from isotrain.common.options.hub_models import pinning, resolve_models

        models = self.world.on_main(lambda: resolve_models(names))
        stack.enter_context(pinning(models))
        return {f"{model}@{model.revision}".removesuffix("@main"): model.commit for model in models}

    @property
    def best_step(self) -> int | None:
        """The step that `keep_best` keeps so far."""
        return self.state.best.step if self.options.keep_best and self.state.best else None

    def stored_settings(self, name: str) -> dict[str, Any]:
        """Returns one of the JSON files among the checkpoint's assets, for what an earlier launch has decided."""
        path = self.checkpoint and self.checkpoint.folder / ASSETS / name
        return dict(json.loads(path.read_bytes())) if path and path.exists() else {}

    def recall(self, corpus: Corpus) -> Decisions:
        """A corpus calls this once its sources are open, and adds its own decisions, which checkpoints then store."""
        return self._start.recall(corpus)

    def check(self, corpus: Corpus, reference: ModelConfig | None = None) -> None:
        """Compares this run with the earlier one, before the model loads. `reference` is a second, frozen model."""
        config, start = self.config, self._start
        if self.world.nodes > 1:
            from isotrain.checkpoint.options.nodes import check_same_files

            check_same_files({path: path for path in corpus.local_files()}, self.world)
        if config.model.lora.adapter_path:
            from isotrain.checkpoint.options.frozen import check_not_merged

            self.world.on_main(lambda: check_not_merged(config.model))
        self.fingerprints = resume.take_fingerprints(config, corpus, reference, start.fingerprints, self.world)
        changes = start.check_changes(self.fingerprints)
        names = {change.name for change in changes if change.change != "free"}
        same_loss = ("train.", resume.BITWISE)
        has_other_loss = "train.checkpoint.reset_data" in names or any(not x.startswith(same_loss) for x in names)
        self.measures_otherwise = has_other_loss or any(change.name == EVAL_FILES for change in changes)
        if has_other_loss:
            self.state.health.recent = []
        self.state.health.has_learned |= not config.train.optimizer.lr  # then it isn't meant to
        start.check_unfinished()

    def restore(self, lm: HFModel, optimizer_state: dict[str, Tensor]) -> None:
        """Loads the checkpoint, if there is one, into the model and the optimizer's state."""
        if self.checkpoint:
            log.info(f"Resuming from {self.checkpoint.folder}.")
            self.checkpoint.load(lm, optimizer_state, self.world)
        elif self.record and self.record.get("recipe", {}).get("train.max_steps") != 0:
            log.info(f"The run in {self.folder} stopped before its first checkpoint, so it starts again.")

    def begin(self, model: Model, hf_config: HFConfig, corpus: Corpus) -> None:
        """Takes the folder over. With `overwrite` or a finished run in it, that waits until a step has worked."""
        with self.world.sync_errors():
            if self.world.is_main:
                self._assets = build_assets(model.lm, hf_config, self.config.model, corpus, model.dtype)
                self._provenance = resume.provenance_of(corpus, self._commits)
                if self.options.overwrite:
                    self.record = {"id": uuid.uuid4().hex[:12]}
        if not self.options.overwrite and not self.record.get("finished"):
            self.take_over()

    def take_over(self) -> None:
        """Sets aside what this run replaces, and records the recipe, unless that is done. Every rank calls this."""
        if self.has_taken_over:
            return
        with self.world.sync_errors(), writing(self.folder):
            if self._lock:  # which the first rank holds
                self.check_folder()
                for unfinished in list(self.checkpoints.glob(".global_step_*")):
                    with suppress(OSError):  # NFS holds on to a file that is open
                        files.remove(unfinished)
                files.set_aside(self._start.damaged, "damaged")
                self._set_results_aside(self.checkpoint.state.step if self.checkpoint and not self.starts_folder else 0)
                self._record_start()
                self._resources.enter_context(keeping_log(self.folder / LOG, self._lock.is_taken_over))
                self._resources.callback(self._record_counts)
        self.has_taken_over = True

    def _record_start(self) -> None:
        """Writes run.json and config.yaml. The provenance of earlier launches is kept too."""
        config, record, step = self.config, self.record, self.state.step
        earlier = {name: record[name] for name in self._provenance if name in record}
        if earlier and earlier != self._provenance:
            record["earlier_launches"] = [*record.get("earlier_launches", []), earlier]
        if config.train.writes_samples:
            record["has_samples"] = True
        record["evaluated"] = {at: best for at, best in record.get("evaluated", {}).items() if int(at) <= step}
        recipe = redact(values_of(config))
        self.update_record(**self._provenance, recipe=recipe, fingerprints=self.fingerprints, finished=False)
        path = self.folder / "config.yaml"
        is_the_recipe = path.exists() and os.path.isfile(config.recipe_path) and path.samefile(config.recipe_path)
        files.replace_file(path, dump_config(config, path.read_text(errors="replace") if is_the_recipe else ""))

    def _record_counts(self) -> None:
        """Notes in run.json how many rows were read, dropped, cut or changed, however the launch ends."""
        with suppress(UserError):
            self.update_record(data_counts=dict(self.state.counts))

    def save(self, lm: HFModel, optimizer_state: dict[str, Tensor], lanes: Sequence[Any], is_last: bool) -> None:
        """Saves a checkpoint. `lanes` holds the states of this rank's lanes, or none if another rank has the same."""
        self.take_over()
        small = {}
        if self.world.is_main:
            if len(sys.modules) != self._module_count:  # a function may import the user's code when it is called
                self.fingerprints = resume.fingerprint_user_code() | self.fingerprints
                self._module_count = len(sys.modules)
            small = saved_files(self.state, redact(values_of(self.config)), self.fingerprints, self._assets)
        self.saver.save(self.state.step, saved_tensors(lm, optimizer_state), small, is_last, lanes)

    def note_evaluation(self) -> bool:
        """Notes that a saved step's evaluation is logged, or a resume does it again. Returns whether that worked."""
        best = self.state.best and dataclasses.asdict(self.state.best)
        before = list(self.record.get("evaluated", {}).items())[-1:]  # this step's save may yet fail
        with suppress(UserError):
            if self.world.is_main and self.has_taken_over:
                self.update_record(evaluated=dict(before) | {str(self.state.step): best})
                return True
        return False

    def finish(self, lm: HFModel) -> None:
        """Exports the model, with `keep_best` that of the best step, and marks the run as finished."""
        if not self.has_taken_over and not self.options.overwrite:  # it was finished, and has taken no step
            self.config = self._start.as_it_finished()
        step = self.state.step_to_export(bool(self.options.keep_best), self.checkpoints)
        self.take_over()
        if self.options.save_hf_weights:
            with self.world.sync_errors(), writing(self.folder):
                if self.world.is_main:
                    self.check_folder()
                    files.set_aside([self.folder / name for name in _EXPORTS], "replaced")  # made by a user meanwhile
            if step != self.state.step:
                log.info(f"Going back to step {step}, the best, for the export.")
                read_checkpoint(self.checkpoints / folder_name(step), self.world).load(lm, None, self.world)
            export_run(self.folder, lm, self._assets, self.config, self.fingerprints, step, self.world)
        with self.world.sync_errors():
            if self.world.is_main:
                best = self.config.goal and self.state.best
                self.update_record(
                    finished=True,
                    stopped_early=self.state.has_run_out_of(self.config.train.early_stopping_patience),
                    best={"metric": best.metric, "value": best.value, "step": best.step} if best else None,
                )
        self.world.stop_watching()  # from here on, a script's ranks may end one by one

    def close(self) -> None:
        """Lets a save in progress end, and releases the folder. It is safe after an error, and to call twice."""
        self._resources.close()
