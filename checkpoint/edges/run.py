"""`Run` is what a task script and the loop see of the run's folder, the resume policy, saving and the export."""

import copy
import dataclasses
import datetime
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrain.checkpoint.edges.assets import Assets, build_assets
from isotrain.checkpoint.edges.export import export_run
from isotrain.checkpoint.edges.folder import SAMPLES, RunFolder, check_inputs
from isotrain.checkpoint.edges.format import (
    ASSETS,
    folder_name,
    list_checkpoints,
    read_checkpoint,
    saved_files,
    saved_tensors,
)
from isotrain.checkpoint.edges.nodes import check_same_files, check_same_job, check_shared_folder
from isotrain.checkpoint.edges.provenance import commits, fingerprint_user_code, versions
from isotrain.checkpoint.edges.resume import (
    LIMITS,
    check_changes,
    check_folder_for_evaluation,
    check_needs_export,
    check_unfinished,
    choose_start,
    recall_data,
    take_fingerprints,
)
from isotrain.checkpoint.options.migrate import restore_tensors
from isotrain.checkpoint.saver import Saver
from isotrain.checkpoint.shards import Tensors
from isotrain.common.errors import UserError, refuse_url
from isotrain.common.hub_models import is_hub_name
from isotrain.common.secrets import redact
from isotrain.common.user_code import imported_code
from isotrain.configs.keys import values_of
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.edges.corpus import EVAL_FILES, Corpus
from isotrain.data.edges.decisions import Decisions
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import HFModel
from isotrain.modeling.model import Model
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 5.0  # long enough for the ranks of a job that was just ended to go


class Run:
    """A training run and its folder. Every rank calls `check`, `restore`, `begin`, `save`, `finish` and `close`.

    Nothing in the folder changes before `take_over`, so a run that fails to start costs nothing.
    """

    def __init__(self, config: Config, world: World, frozen_model_key: str | None = None) -> None:
        check_same_job(config, world)
        self.config = copy.deepcopy(config)
        self._pins = ExitStack()
        self._commits: dict[str, str] = {}
        self.world = world
        self.options = config.train.checkpoint
        refuse_url(self.options.output_dir, "train.checkpoint.output_dir", is_output=True)
        refuse_url(self.options.load_path, "train.checkpoint.load_path", is_output=False)
        self.folder = Path(self.options.output_dir).expanduser()
        self.fingerprints: dict[str, str] = {}  # set by `check`
        self.assets: Assets = {}  # set by `begin`, on the first rank
        self._provenance: dict[str, Any] = {}  # likewise
        self.has_taken_over = False
        self.measures_otherwise = False  # whether more than the `train` section has changed since the checkpoint
        self._module_count = 0  # when the user's code was last fingerprinted
        self._folder = RunFolder(self.folder, self.options, config.train.writes_samples)

        with ExitStack() as on_failure:
            on_failure.callback(self._folder.unlock)
            self._folder.record = world.on_main(self._claim_folder)
            check_shared_folder(self.folder, world)
            self.saver = Saver(self._folder.checkpoints, self.options, world, self.check_folder)
            on_failure.callback(self.saver.close)
            world.set_timeout(config.train.timeout_minutes)  # the saver's group was the last to be made
            on_failure.callback(world.stop_watching)
            self._start = choose_start(self._folder, self.options, world)
            self._fix_template()
            self._pin(frozen_model_key)
            on_failure.pop_all()

        self.checkpoint = self._start.checkpoint
        self.state = self._start.state
        self.is_explicit = self._start.is_explicit
        if self.starts_folder:  # these are of another folder's steps
            self.state.best, self.state.kept_steps, self.state.awaits_evaluation = None, [], False
            self.state.health.good_step = None

    def _claim_folder(self) -> dict[str, Any]:
        self._folder.lock(LOCK_WAIT_SECONDS)
        check_inputs(self.config, self._folder)
        self._folder.record = self._folder.read_record()
        if self.config.train.only_evaluates:
            check_folder_for_evaluation(self._folder)
        return self._folder.record

    def _fix_template(self) -> None:
        """Some chat templates print the date, so a run keeps the one that it began on. It keeps ChatML too."""
        if self.config.data.chat_template == "auto" and self._start.recipe.get("data.chat_template") == "chatml":
            self.config.data.chat_template = "chatml"
        if self.config.data.template_date is None:
            today = self.world.on_main(lambda: datetime.date.today().isoformat())
            self.config.data.template_date = self._start.recipe.get("data.template_date") or today

    def _pin(self, frozen_model_key: str | None) -> None:
        values = values_of(self.config)
        keys = ("model.model_path", "model.config_path", "model.tokenizer_path", "model.lora.adapter_path")
        entries = [(key, values[key]) for key in (*keys, frozen_model_key) if key and values[key]]
        for key, named in self.config.named_code().items():
            entries += [(key, entry) for entry in named if "/" in entry and not entry.endswith(".py")]
        if self.world.on_main(lambda: any(is_hub_name(path) for _, path in entries)):
            from isotrain.common.options.hub_models import pinning, resolve_models

            models = self.world.on_main(lambda: resolve_models(entries))
            self._pins.enter_context(pinning(models))
            self._commits = {f"{model}@{model.revision}".removesuffix("@main"): model.commit for model in models}

    @property
    def record(self) -> dict[str, Any]:
        """The content of run.json. Until `begin`, that is what the earlier run left."""
        return self._folder.record

    @property
    def starts_folder(self) -> bool:
        """Whether the folder has no steps of this run yet: it is new, or goes on from another run's checkpoint."""
        if self.checkpoint is None:
            return True
        path = self.checkpoint.folder  # it may be a link in the folder, or a link to one that is
        return self._folder.checkpoints.resolve() not in (path.parent.resolve(), path.resolve().parent)

    @property
    def has_samples(self) -> bool:
        """Whether samples.jsonl is the run's, and not a file of the user's own."""
        return SAMPLES in self._folder.results

    @property
    def best_step(self) -> int | None:
        """The step that `keep_best` keeps so far."""
        if self.options.keep_best and self.state.best:
            return self.state.best.step
        return None

    def update_record(self, **values: Any) -> None:
        """Writes values to run.json. Only the first rank calls this."""
        self._folder.update_record(**values)

    def check_folder(self) -> None:
        """Raises on the first rank if the folder has been removed, or another job has taken it over."""
        self._folder.check_still_ours()

    def recall(self, corpus: Corpus) -> Decisions:
        """A corpus calls this once its sources are open, and adds its own decisions, which checkpoints then store."""
        return recall_data(self._start, self.config, corpus, self.world)

    def check(self, corpus: Corpus, reference: ModelConfig | None = None) -> None:
        """Compares this run with the earlier one, before the model loads.

        `reference` is a second, frozen model that the loss depends on: a reference model or a teacher.
        """
        check_same_files({path: path for path in corpus.local_files()}, self.world)
        self.fingerprints = take_fingerprints(self.config, corpus, reference, self._start.fingerprints, self.world)
        changes = check_changes(self._start, self.config, self.fingerprints, self.folder)
        names = {change.name for change in changes if change.change != "free"}
        has_other_loss = "train.checkpoint.reset_data" in names or any(not name.startswith("train.") for name in names)
        self.measures_otherwise = has_other_loss or any(change.name == EVAL_FILES for change in changes)
        if has_other_loss:
            self.state.health.recent = []
        self.state.health.has_learned |= not self.config.train.optimizer.lr  # then it isn't meant to
        check_unfinished(self._start, self.config, self._folder)

    def stored_settings(self, name: str) -> dict[str, Any]:
        """Returns one of the JSON files among the checkpoint's assets, for what an earlier launch has decided."""
        path = self.checkpoint and self.checkpoint.folder / ASSETS / name
        return dict(json.loads(path.read_bytes())) if path and path.exists() else {}

    def restore(self, lm: HFModel, optimizer_state: dict[str, Tensor]) -> None:
        """Loads the checkpoint, if there is one, into the model and the optimizer's state."""
        if self.checkpoint:
            log.info(f"Resuming from {self.checkpoint.folder}.")
            with self.world.sync_errors():
                restore_tensors(Tensors(self.checkpoint.folder), lm, optimizer_state)
        elif self.record and self.record.get("recipe", {}).get("train.max_steps") != 0:
            log.info(f"The run in {self.folder} stopped before its first checkpoint, so it starts again.")

    def begin(self, model: Model, hf_config: HFConfig, corpus: Corpus) -> None:
        """Takes the folder over. With `overwrite` or a finished run in it, that waits until a step has worked."""
        with self.world.sync_errors():
            if self.world.is_main:
                self.assets = build_assets(model.lm, hf_config, self.config.model, corpus, model.dtype)
                script = str(imported_code().get("__main__", ""))
                self._provenance = {
                    "script": script,
                    "versions": versions(),
                    "commits": commits(corpus) | self._commits,
                }
                if self.options.overwrite:
                    self._folder.start_new_record()
        if not self.options.overwrite and not self.record.get("finished"):
            self.take_over()

    def take_over(self) -> None:
        """Clears away what this run replaces, and records the recipe, unless that is done. Every rank calls this."""
        if self.has_taken_over:
            return
        with self.world.sync_errors():
            if self.world.is_main:
                self._folder.clear(self.checkpoint, self._start.damaged)
                self._folder.record_start(self.config, self.state.step, self.fingerprints, self._provenance)
        self.has_taken_over = True

    def save(self, lm: HFModel, optimizer_state: dict[str, Tensor], lanes: Sequence[Any], is_last: bool) -> None:
        """Saves a checkpoint. `lanes` holds the states of this rank's lanes, or none if another rank has the same."""
        self.take_over()
        files = {}
        if self.world.is_main:
            if len(sys.modules) != self._module_count:  # a function may import the user's code when it is called
                self.fingerprints, self._module_count = fingerprint_user_code() | self.fingerprints, len(sys.modules)
            files = saved_files(self.state, redact(values_of(self.config)), self.fingerprints, self.assets)
        self.saver.save(self.state.step, saved_tensors(lm, optimizer_state), files, is_last, lanes)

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
            check_needs_export(self.config, self._folder)
            self.config = copy.deepcopy(self.config)
            for name in LIMITS:
                setattr(self.config.train, name, self.record["recipe"].get(f"train.{name}"))
        self._check_result()
        self.take_over()
        self.world.on_main(self.check_folder)
        step = self.best_step or self.state.step
        if self.options.save_hf_weights:
            if step != self.state.step:
                log.info(f"Going back to step {step}, the best, for the export.")
                self.load_weights(lm, read_checkpoint(self._folder.checkpoints / folder_name(step), self.world).folder)
            export_run(self.folder, lm, self.assets, self.config, self.fingerprints, step, self.world)
        with self.world.sync_errors():
            if self.world.is_main:
                with suppress(OSError):
                    if self.options.save_hf_weights:
                        self._folder.discard_stale_exports()
                best, patience = self.config.goal and self.state.best, self.config.train.early_stopping_patience
                self.update_record(
                    finished=True,
                    stopped_early=self.state.has_run_out_of(patience),
                    best={"metric": best.metric, "value": best.value, "step": best.step} if best else None,
                )
        self.world.stop_watching()  # from here on, a script's ranks may end one by one

    def _check_result(self) -> None:
        """A best step is a result, even if the run has diverged since."""
        if self.best_step == 0:
            raise UserError(
                "No step evaluated better than the model that the run began from, so it has no export. Try a lower "
                f"train.optimizer.lr, or export {self._folder.checkpoints / folder_name(self.state.step)} anyway."
            )
        if not (self.best_step and self.state.health.has_learned):
            self.state.health.check(list_checkpoints(self._folder.checkpoints))

    def load_weights(self, lm: HFModel, checkpoint: Path) -> None:
        """Puts the weights of one of the run's checkpoints in the place of the model's."""
        with self.world.sync_errors():
            tensors = Tensors(checkpoint)
            tensors.shapes = {name: shape for name, shape in tensors.shapes.items() if name.startswith("model.")}
            restore_tensors(tensors, lm, {})

    def close(self) -> None:
        """Lets a save in progress end, and releases the folder. It is safe after an error, and to call twice."""
        try:
            self.saver.close()
        finally:
            self._pins.close()
            self.world.stop_watching()
            self._folder.unlock()
