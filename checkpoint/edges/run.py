"""`Run` takes a run through one launch: from where its folder left off, through its saves, to its export."""

import dataclasses
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from torch import Tensor

from isotrain.checkpoint.edges import provenance, resume
from isotrain.checkpoint.edges.assets import build_assets
from isotrain.checkpoint.edges.export import export_run
from isotrain.checkpoint.edges.files import Files
from isotrain.checkpoint.edges.folder import SAMPLES, RunFolder
from isotrain.checkpoint.edges.state import ASSETS, read_checkpoint, saved_files, saved_tensors
from isotrain.checkpoint.store import Saver, folder_name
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

_MODEL_KEYS = ("model.model_path", "model.config_path", "model.tokenizer_path", "model.lora.adapter_path")


class Run:
    """A training run and its folder. Every rank calls `check`, `restore`, `begin`, `save`, `finish` and `close`.

    Nothing in the folder changes before `take_over`, so a run that fails to start costs nothing. `run.config` is the
    recipe as it runs and is stored. `frozen_model_key` is the config key that holds a second model's path, if any.
    """

    def __init__(self, config: Config, world: World, frozen_model_key: str | None = None) -> None:
        self.world, self.options = world, config.train.checkpoint
        refuse_url(self.options.output_dir, "train.checkpoint.output_dir")
        refuse_url(self.options.load_path, "train.checkpoint.load_path")
        self._folder = RunFolder(config)
        self.folder = self._folder.path
        with ExitStack() as stack:
            stack.callback(self._folder.release)
            if world.nodes > 1:
                from isotrain.checkpoint.options import nodes

                nodes.check_same_job(config, world)
            self._folder.record = world.on_main(lambda: self._folder.claim(config))
            if world.nodes > 1:
                nodes.check_shared_folder(self.folder, world)
            stack.callback(world.stop_watching)
            self.saver = Saver(self._folder.checkpoints, self.options, world, self.check_folder)
            stack.enter_context(closing(self.saver))
            world.set_timeout(config.train.timeout_minutes)  # the saver's group was the last to be made
            self._start = resume.choose_start(self._folder, world)
            self.config = resume.as_it_runs(config, self._start, world)
            self._commits = self._pin_hub_models(frozen_model_key, stack)
            self._resources = stack.pop_all()
        world.on_exit.callback(self.close)

        self.checkpoint, self.state, self.is_explicit = (
            self._start.checkpoint,
            self._start.state,
            self._start.is_explicit,
        )
        # The folder has no steps of this run yet if it is new, or goes on from another run's checkpoint. One of its own
        # may be a link in the folder, or be named by a link to it.
        path, own = self.checkpoint and self.checkpoint.folder, self._folder.checkpoints.resolve()
        self.starts_folder = not path or own not in (path.parent.resolve(), path.resolve().parent)
        if self.starts_folder:  # these are of another folder's steps
            self.state.best, self.state.kept_steps, self.state.awaits_evaluation = None, [], False
            self.state.health.good_step = None
        self.has_samples = SAMPLES in self._folder.results  # whether that file is the run's, and not the user's own
        self.has_taken_over = False
        self.fingerprints: dict[str, str] = {}  # set by `check`
        self.measures_otherwise = False  # likewise: whether more than the `train` section has changed
        self._assets: Files = {}  # set by `begin`, on the first rank
        self._provenance: dict[str, Any] = {}  # likewise
        self._module_count = 0  # when the user's code was last fingerprinted

    def _pin_hub_models(self, frozen_model_key: str | None, stack: ExitStack) -> dict[str, str]:
        """Until the `stack` closes, a name on the hub means the first rank's commit. Returns those by name."""
        values = values_of(self.config)
        paths = [(key, values[key]) for key in (*_MODEL_KEYS, frozen_model_key) if key and values[key]]
        names = self.world.broadcast([x for x in paths + provenance.named_models(self.config) if is_hub_name(x[1])])
        if not names:
            return {}
        from isotrain.common.options.hub_models import pinning, resolve_models

        models = self.world.on_main(lambda: resolve_models(names))
        stack.enter_context(pinning(models))
        return {f"{model}@{model.revision}".removesuffix("@main"): model.commit for model in models}

    @property
    def record(self) -> dict[str, Any]:
        """The content of run.json. Until `begin`, that is what the earlier run left."""
        return self._folder.record

    @property
    def best_step(self) -> int | None:
        """The step that `keep_best` keeps so far."""
        return self.state.best.step if self.options.keep_best and self.state.best else None

    def update_record(self, **values: Any) -> None:
        """Writes values to run.json. Only the first rank calls this."""
        self._folder.update_record(**values)

    def check_folder(self) -> None:
        """Raises on the first rank if the folder has been removed, or another job has taken it over."""
        self._folder.check_still_ours()

    def stored_settings(self, name: str) -> dict[str, Any]:
        """Returns one of the JSON files among the checkpoint's assets, for what an earlier launch has decided."""
        path = self.checkpoint and self.checkpoint.folder / ASSETS / name
        return dict(json.loads(path.read_bytes())) if path and path.exists() else {}

    def recall(self, corpus: Corpus) -> Decisions:
        """A corpus calls this once its sources are open, and adds its own decisions, which checkpoints then store."""
        if self.checkpoint and self.checkpoint.has_older_format:
            from isotrain.checkpoint.options.migrate import upgrade

            upgrade(self.state, self.checkpoint, self.config, corpus, self.world)
        if self.is_explicit:
            from isotrain.checkpoint.options.load_path import apply_resets

            apply_resets(self.state, self._start.recipe, self.config, corpus, self.world)
        return self.state.decisions

    def check(self, corpus: Corpus, reference: ModelConfig | None = None) -> None:
        """Compares this run with the earlier one, before the model loads. `reference` is a second, frozen model."""
        config, start = self.config, self._start
        if self.world.nodes > 1:
            from isotrain.checkpoint.options.nodes import check_same_files

            check_same_files({path: path for path in corpus.local_files()}, self.world)
        if config.model.lora.adapter_path:
            from isotrain.checkpoint.options.adapters import check_not_merged

            self.world.on_main(lambda: check_not_merged(config.model))
        self.fingerprints = provenance.take_fingerprints(config, corpus, reference, start.fingerprints, self.world)
        changes = resume.check_changes(start, config, self.fingerprints)
        names = {change.name for change in changes if change.change != "free"}
        same_loss = ("train.", provenance.BITWISE)
        has_other_loss = "train.checkpoint.reset_data" in names or any(not x.startswith(same_loss) for x in names)
        self.measures_otherwise = has_other_loss or any(change.name == EVAL_FILES for change in changes)
        if has_other_loss:
            self.state.health.recent = []
        self.state.health.has_learned |= not config.train.optimizer.lr  # then it isn't meant to
        resume.check_unfinished(start, config, self._folder)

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
                script, commits = str(imported_code().get("__main__", "")), provenance.commits(corpus) | self._commits
                self._provenance = {"script": script, "versions": provenance.versions(), "commits": commits}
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
                self.fingerprints = provenance.fingerprint_user_code() | self.fingerprints
                self._module_count = len(sys.modules)
            files = saved_files(self.state, redact(values_of(self.config)), self.fingerprints, self._assets)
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
            self.config = resume.as_it_finished(self.config, self._folder)
        step = self.state.step_to_export(bool(self.options.keep_best), self._folder.checkpoints)
        self.take_over()
        self.world.on_main(self.check_folder)
        if self.options.save_hf_weights:
            if step != self.state.step:
                log.info(f"Going back to step {step}, the best, for the export.")
                read_checkpoint(self._folder.checkpoints / folder_name(step), self.world).load(lm, None, self.world)
            export_run(self.folder, lm, self._assets, self.config, self.fingerprints, step, self.world)
        with self.world.sync_errors():
            if self.world.is_main:
                with suppress(OSError):
                    if self.options.save_hf_weights:
                        self._folder.discard_stale_exports()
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
