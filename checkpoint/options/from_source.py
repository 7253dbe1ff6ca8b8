"""What an export takes from the starting model: frozen weights, and what training never uses, such as towers."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from torch import Tensor

from isotrain.checkpoint.edges.assets import Source
from isotrain.checkpoint.edges.export import Layout, Trained, converted
from isotrain.checkpoint.edges.files import is_finite
from isotrain.checkpoint.edges.provenance import is_same
from isotrain.common.errors import UserError
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.edges.hf_config import is_classifier, load_hf_config, vocab_size
from isotrain.modeling.edges.initialize import grow_embedding
from isotrain.modeling.edges.meta_model import build_meta_model, stored_tensors
from isotrain.modeling.edges.stored_keys import StoredKeys
from isotrain.modeling.edges.weights import Loader, fingerprint_model, is_leftover, open_weights, starting_weights

log = logging.getLogger(__name__)


def note_dropped_keys(source: Source, config: ModelConfig) -> None:
    """Tells the unused keys that overrides or a new head have taken out of the model from those that it never loads."""
    with suppress(UserError):  # it may not build without the overrides
        hf_config = load_hf_config(dataclasses.replace(config, model_config={}))
        own_model = build_meta_model(hf_config, config.trust_remote_code, is_classifier(hf_config))
        never_used = StoredKeys(own_model, source.unused_keys).unused
        source.unused_keys, source.dropped_keys = never_used, sorted(set(source.unused_keys) - set(never_used))


def _check_source(trained: Trained) -> None:
    """Makes sure that the source is still the model that the run began from. That may read gigabytes."""
    config = trained.config
    if trained.is_source_checked or not (config.model_path or config.lora.adapter_path):  # or it comes from the seed
        return
    remedy = "Name that model's place in --model-path of `isotrain export`."
    try:
        trained.is_source_checked = is_same(fingerprint_model(config), trained.fingerprints["model"])
    except (UserError, OSError):
        raise UserError(f"What didn't train is in {config.source}, which can't be read. {remedy}") from None
    if not trained.is_source_checked:
        raise UserError(f"{config.source} is not the model that was adapted. {remedy}")


def frozen_weights(trained: Trained, names: list[str]) -> dict[str, Loader]:
    """Returns a loader for each. A random model's buffer keeps the value that it was built with."""
    _check_source(trained)
    loaders, built = starting_weights(trained.lm, trained.config, names, trained.seed), stored_tensors(trained.lm)
    return {name: loaders.get(name, partial(built.get, name)) for name in names}


def carry(layout: Layout, trained: Trained, may_leave_out: bool) -> Iterator[tuple[str, Tensor]]:
    """Settles the carried tensors' entries in the `layout` at once, and returns the tensors one by one."""
    try:
        _check_source(trained)
    except UserError as error:
        needed = [key for key in layout.carried if not is_leftover(key)]
        lacking = f"{len(layout.carried)} tensor(s) that training never used, such as {min(needed or layout.carried)}"
        if needed and not may_leave_out:
            raise UserError(f"{error} If it is lost, --without-source leaves out {lacking}.") from None
        log.warning(f"The export goes without {lacking}. {error}")
        for key in layout.carried:
            del layout.entries[key]
        return iter(())

    # A layer for multi-token prediction may have its own embedding and head, which grow with the model's.
    embedding = layout.plain.get_input_embeddings().weight
    name = next(name for name, parameter in layout.plain.named_parameters() if parameter is embedding)
    shapes = [layout.stored[key].shape for key in layout.keys_by_name.get(name, [])]
    for key in layout.carried:
        entry = layout.entries[key]
        if entry.shape in shapes and ("embed" in key or "head" in key):
            layout.entries[key] = entry._replace(shape=(vocab_size(layout.plain.config), *entry.shape[1:]))
    stored = open_weights(trained.config.source)

    def read(key: str) -> Tensor:
        tensor, (_, dtype, shape) = stored[key][...], layout.entries[key]
        if tensor.shape != shape:
            tensor = grow_embedding(tensor, shape[0], trained.seed, key)
        may_overflow = tensor.dtype != dtype and is_finite(tensor.float())  # a stored mask may hold infinities
        return converted(key, tensor, dtype) if may_overflow else tensor.to(dtype)

    return ((key, read(key)) for key in layout.carried)
