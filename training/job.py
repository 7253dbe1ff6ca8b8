"""The two calls of a task script: `set_up` comes before the model is sharded, and `fit` after."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from operator import attrgetter

from isotrain.checkpoint.edges.assets import ADAPTER_CONFIG
from isotrain.checkpoint.edges.config_files import CONFIG, stop_ids_of
from isotrain.checkpoint.edges.format import ASSETS
from isotrain.checkpoint.edges.run import Run
from isotrain.checkpoint.shards import Tensors
from isotrain.common.errors import UserError
from isotrain.common.hub_models import HubModel, is_hub_name, resolve_model, revision_of
from isotrain.configs.keys import values_of
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.edges.corpus import Corpus
from isotrain.data.rows.encoder import Encoder
from isotrain.data.rows.tokenizer import TextTokenizer
from isotrain.modeling.edges.blocks import transform_blocks
from isotrain.modeling.edges.hf_config import HFConfig, load_hf_config, vocab_size, with_vocabulary
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.edges.weights import load_weights
from isotrain.modeling.model import Model, build_model
from isotrain.modeling.options.override_checks import check_overrides_kept, overridden_stop_ids, warn_of_other_rope
from isotrain.parallel.edges.numerics import set_up_process
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.options.experts import check_has_experts
from isotrain.parallel.sharding import is_sharded
from isotrain.parallel.world import World
from isotrain.training.loader import DataLoader, StepSource
from isotrain.training.loop import run_loop
from isotrain.training.objectives import Objective
from isotrain.training.optimizer import Optimizer
from isotrain.training.options.frozen import Reference, frozen_model_config, load_teacher

log = logging.getLogger(__name__)

_MODEL_KEYS = ("model.model_path", "model.config_path", "model.tokenizer_path", "model.lora.adapter_path")
_REWARDS = "rl.rewards"


@dataclass
class Job:
    """A run that is checked and ready to train. Its model is on the meta device, and not yet sharded."""

    config: Config
    run: Run
    corpus: Corpus
    hf_config: HFConfig
    model: Model
    frozen_config: ModelConfig | None  # of the teacher or reference model that the recipe names, if any
    frozen_models: list[Model]  # those that are loaded

    def load_reference(self, starting_policy: bool = False) -> Reference:
        """Loads the model that the recipe names, or else the starting policy. Call it before sharding the policy."""
        source = None if starting_policy else self.frozen_config
        tokens = len(self.corpus.tokenizer) if source else vocab_size(self.model.lm.config)
        reference = Reference(self.config, source, self.model, self.model.mesh, tokens)
        self.frozen_models.append(reference.model)
        return reference

    def load_teacher(self, tokens: int = 0) -> Model:
        """Loads and shards the model that the recipe names, with at least `tokens` rows in its embedding."""
        if self.frozen_config is None:
            raise UserError("No teacher is named. Pass set_up a frozen_model_key, and set that key in the recipe.")
        teacher = load_teacher(self.config, self.frozen_config, self.model, self.corpus, tokens)
        self.frozen_models.append(teacher)
        return teacher

    def data_loader(self, collates: bool = True) -> DataLoader:
        return DataLoader(self.config, self.corpus, [self.model, *self.frozen_models], collates)


def set_up(
    config: Config,
    mesh: Mesh,
    encoder: Callable[[TextTokenizer, int], Encoder],
    *,
    scores: bool = False,
    frozen_model_key: str | None = None,
) -> Job:
    """Claims the run's folder, opens the data, checks both against any earlier run, and builds the model.

    `encoder` turns rows into samples. With `scores` the model gives one score for a sequence, as a reward model does.
    `frozen_model_key` is the config key that holds the path of a teacher or a reference model.
    """
    set_up_process(config.train, mesh.world.device)
    with ExitStack() as on_failure:
        run = on_failure.enter_context(closing(Run(config, mesh.world)))
        mesh.world.on_exit.callback(run.close)  # the script may fail before it calls `fit`
        pin_hub_models(config, mesh.world, frozen_model_key)
        hf_config = load_hf_config(config.model)
        stored = run.stored_settings(CONFIG)
        stored = stored.get("text_config", stored)
        if not config.model.model_path and not config.model.model_config.get("vocab_size"):
            hf_config = with_vocabulary(hf_config, stored.get("vocab_size", 0))  # earlier releases kept unused rows
        log.info("Opening the tokenizer and the data.")
        corpus = Corpus(config, encoder, vocab_size(hf_config), mesh.world, run.recall)
        corpus.stop_ids += overridden_stop_ids(config.model)
        if scores:
            hf_config.num_labels = 1
            text = hf_config.get_text_config()  # an adapter is loaded with its base's padding token
            own_id = getattr(text, "pad_token_id", None)
            is_fixed = config.model.lora.enable and stored.get("pad_token_id", own_id) == own_id
            text.pad_token_id = corpus.text_tokenizer.choose_padding(own_id if is_fixed else None)
        frozen_config = None
        if frozen_model_key:
            path = attrgetter(frozen_model_key)(config)
            frozen_config = frozen_model_config(config.model, path, corpus, frozen_model_key)
        run.check(corpus, frozen_config)

        model = build_model(
            config,
            hf_config,
            mesh,
            len(corpus.tokenizer),
            scores=scores,
            new_tokens=corpus.text_tokenizer.adds_tokens,
            shares_prompts=not corpus.encoder.packs,  # samples that aren't packed are prompts with their answers
            unseen_tokens=_unseen_tokens(run, hf_config, corpus),
        )
        if run.checkpoint is None:  # a run that has begun must be able to go on
            check_overrides_kept(config.model, model.lm.config)
        elif not run.is_explicit:
            warn_of_other_rope(config.model, hf_config, run.checkpoint.folder / ASSETS)
        on_failure.pop_all()
    return Job(config, run, corpus, hf_config, model, frozen_config, frozen_models=[])


def _unseen_tokens(run: Run, hf_config: HFConfig, corpus: Corpus) -> list[int]:
    """Returns the special tokens of the data, if the model may not know them. A stored run keeps its own choice."""
    stored = run.stored_settings(ADAPTER_CONFIG).get("trainable_token_indices")
    if stored:
        return list(next(iter(stored.values())))
    template = corpus.text_tokenizer.template if corpus.trains_on_chats else None
    is_base = template and not corpus.text_tokenizer.came_with_template
    has_new_stop = not stop_ids_of(run.config.model, hf_config, []) >= set(corpus.stop_ids)
    goes_on = run.checkpoint and run.checkpoint.fingerprints["chat template"] == run.fingerprints["chat template"]
    if goes_on or not corpus.encoder.packs or not (is_base or has_new_stop):
        return []
    return sorted({*corpus.stop_ids, *corpus.tokenizer.convert_tokens_to_ids(template.delimiters if template else [])})


def fit(job: Job, objective: Objective, source: StepSource | None = None, *, dropout: bool = True) -> None:
    """Loads the weights or the checkpoint into the shards, trains, and exports the model.

    Steps come from the data loader, unless another `source` is given.
    """
    config, run, model, mesh = job.config, job.run, job.model, job.model.mesh
    with closing(run):
        if mesh.world.size > 1 and not is_sharded(model):
            raise UserError("The model is not sharded, so each rank would train its own. Call `shard` before `fit`.")
        if config.train.bitwise and not is_sharded(model):
            raise UserError("train.bitwise runs one rank as it runs several. Call `shard` before `fit`.")
        check_has_experts([model, *job.frozen_models], mesh)
        source = source or job.data_loader()

        load_weights(model, config, mesh.world, resumes=run.checkpoint is not None)
        stored = Tensors(run.checkpoint.folder).shapes if run.checkpoint else {}
        optimizer = Optimizer(model, mesh, config.train.optimizer, stored)
        run.restore(model.lm, optimizer.state)
        log.info("Checking the fast path against the model's own forward pass.")
        choose_path(model, mesh, config.data.max_seq_len)  # the fastest one that gives the model's own results
        model.train(dropout)
        transform_blocks(model, config.train)  # recomputation and compilation

        run.begin(model, job.hf_config, job.corpus)  # nothing in the folder changes before this
        has_ended = run_loop(run, model, optimizer, objective, source, job.corpus)
        if has_ended:
            run.finish(model.lm)


def pin_hub_models(config: Config, world: World, frozen_model_key: str | None = None) -> None:
    """The first rank resolves the hub names, and every rank puts the results in its config in place of the names."""
    values = values_of(config)
    paths = {key: values[key] for key in (*_MODEL_KEYS, frozen_model_key) if key and values[key]}
    rewards: list[str] = values.get(_REWARDS, [])
    reward_models = [entry for entry in rewards if "/" in entry and not entry.endswith(".py")]

    def resolve() -> dict[tuple[str, str], HubModel]:
        models = {}  # by name and revision
        for key, path in [*paths.items(), *((_REWARDS, entry) for entry in reward_models)]:
            if (path, revision_of(path)) not in models and is_hub_name(path):
                model = resolve_model(path, key)
                models[path, model.revision] = model
                log.info(f"{path} is at commit {model.commit}.")
        return models

    models = world.on_main(resolve)
    for key, path in paths.items():
        section, _, name = key.rpartition(".")
        setattr(attrgetter(section)(config) if section else config, name, models.get((path, revision_of(path)), path))
    rewards[:] = [models.get((entry, revision_of(entry)), entry) for entry in rewards]
