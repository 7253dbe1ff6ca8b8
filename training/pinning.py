"""Gives all ranks the same commit of each hub model that a recipe names."""

import logging
from operator import attrgetter

from isotrain.configs.keys import values_of
from isotrain.configs.schema import Config
from isotrain.data.files.hub_models import HubModel, is_hub_name, resolve_model, revision_of
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

_MODEL_KEYS = ("model.model_path", "model.config_path", "model.tokenizer_path", "model.lora.adapter_path")
_REWARDS = "rl.rewards"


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
