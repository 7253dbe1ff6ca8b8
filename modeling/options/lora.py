"""LoRA through peft. The layers are peft's, put into the plain model in place; names, seeds and merging are here."""

import copy
import logging
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.common.errors import UserError, reason
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import LoraConfig, ModelConfig
from isotrain.modeling.edges.layer_kinds import bypassed_layers, set_precision
from isotrain.modeling.edges.meta_model import (
    HFModel,
    meta_parameters,
    outer_layers,
    owner_of,
    stored_tensors,
    tied_names,
    vocabulary_layers,
)
from isotrain.modeling.edges.names import (
    ADAPTER,
    ROWS,
    base_name,
    is_adapter,
    is_within,
    keys_of_other_parts,
    peft_name,
    text_name,
)
from isotrain.modeling.edges.weights import LazyTensor, Loader, missing_weights, open_weights, starting_weights
from isotrain.modeling.options.adapter_files import (
    fit_to_text_model,
    import_peft,
    load_settings,
    resolve_pattern,
    stored_shapes,
    unties_embeddings,
)
from isotrain.modeling.options.multimodal import other_parts, with_towers
from isotrain.modeling.options.token_rows import add_token_rows, trained_rows

log = logging.getLogger(__name__)

_STARTING_ADAPTER = "start"  # its frozen twin, which serves as a reference


def add_lora(lm: HFModel, config: LoraConfig) -> None:
    """Adds adapters to a meta model in place, and freezes what doesn't train along with them."""
    peft = import_peft()
    if config.adapter_path:
        settings = load_settings(config.adapter_path)
        resolve_pattern(settings, config.adapter_path, lm)
        settings.lora_dropout = config.dropout
        settings.inference_mode = False
        settings.init_lora_weights = True
    else:
        settings = _new_settings(peft, lm, config)
    settings.task_type = "SEQ_CLS" if hasattr(lm, "score") else "CAUSAL_LM"
    inject(lm, settings, ADAPTER)

    if hasattr(lm, "score"):
        lm.score.requires_grad_(True)
    if config.adapter_path:
        # What the starting adapter holds in full goes on training, and so is in the new one too.
        held = stored_shapes(config.adapter_path)
        for name, parameter in lm.named_parameters(remove_duplicate=False):
            if text_name(peft_name(name)) in held:
                parameter.requires_grad_(True)


def train_embeddings(lm: HFModel, has_grown: bool) -> None:
    """Lets a model with adapters learn new tokens. Every layer that `has_grown` trains, so that the adapter has it."""
    log.info("The vocabulary has new tokens, so the embedding and the output layer train along with the adapters.")
    layers = vocabulary_layers(lm) if has_grown else outer_layers(lm).values()
    for layer in layers:
        layer.requires_grad_(True)


def train_token_rows(lm: HFModel, ids: list[int]) -> None:
    """Lets a model with adapters learn tokens that it has, but may never have seen, unless their rows train already."""
    if trained_rows(lm) and any(layer.weight.requires_grad for layer in outer_layers(lm).values()):
        raise UserError(
            "The adapter holds single rows of an embedding that would train in full. Train its merged model."
        )
    if ids and not trained_rows(lm) and not lm.get_input_embeddings().weight.requires_grad:
        log.info(f"The rows of {len(ids)} special token(s) train along with the adapters, so that answers end.")
        add_token_rows(lm, dict.fromkeys(outer_layers(lm), ids))


def _new_settings(peft: Any, lm: HFModel, config: LoraConfig) -> Any:
    """Returns peft's settings for a fresh adapter."""
    targets: str | list[str] = "all-linear"
    if config.target_modules != ["all-linear"]:
        targets = config.target_modules
        _check_targets(lm, targets)
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, lora_dropout=config.dropout, target_modules=targets
    )
    # Some routers pass for linear layers, but return more than a matmul's result.
    linear = {name: layer for name, layer in lm.named_modules() if isinstance(layer, nn.Linear)}
    routers = [name for name, layer in linear.items() if "Router" in type(layer).__name__]
    settings.exclude_modules = routers + (bypassed_layers(lm) if targets == "all-linear" else []) or None
    exclude_parts(settings, other_parts(lm))
    return settings


def exclude_parts(settings: Any, paths: list[str]) -> None:
    """Keeps an adapter off all that lies under `paths`, where layers may be named as in the text model."""
    if not paths:
        return
    excluded = settings.exclude_modules or []
    if isinstance(excluded, str):
        patterns = [excluded]
    else:
        patterns = [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded)]
    for path in paths:
        pattern = rf"{re.escape(path)}(\..*)?"
        if pattern not in excluded:
            patterns.append(pattern)
    settings.exclude_modules = "|".join(patterns)


def keep_starting_adapter(lm: HFModel, dtype: torch.dtype) -> None:
    """Adds a frozen twin of the adapter, which loads from the same file."""
    trains = {name for name, parameter in lm.named_parameters() if parameter.requires_grad}
    inject(lm, copy.deepcopy(lm.peft_config[ADAPTER]), _STARTING_ADAPTER)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(name in trains)
    set_precision(lm, dtype)
    _activate(lm, [ADAPTER])


@contextmanager
def as_it_started(lm: HFModel) -> Iterator[None]:
    """Runs the model with the starting adapter, or with none if training began with a fresh one."""
    _activate(lm, [_STARTING_ADAPTER])  # a layer passes over an adapter that it doesn't have
    try:
        yield
    finally:
        _activate(lm, [ADAPTER])


def _activate(lm: HFModel, adapters: list[str]) -> None:
    """Sets peft's private field, since its public switches also change `requires_grad`, which FSDP has noted."""
    for layer in lm.modules():
        if hasattr(layer, "lora_A"):
            layer._active_adapter = adapters


def inject(lm: HFModel, settings: Any, name: str) -> None:
    """Has peft put an adapter's layers into the model, with their parameters on the meta device."""
    peft = import_peft()
    fit_to_text_model(settings, lm)
    settings.modules_to_save = None  # what trains in full is a plain parameter here, not a copy in a wrapper
    rows, settings.trainable_token_indices = settings.trainable_token_indices or {}, None
    try:
        with meta_parameters(), warnings.catch_warnings(action="ignore"):  # about settings that peft mends itself
            peft.inject_adapter_in_model(settings, lm, name)
    except ValueError as error:
        if "lora_dropout" in str(error):
            raise UserError("peft has no dropout for adapters on experts: set model.lora.dropout to 0.") from None
        raise UserError(f"model.lora.target_modules: {reason(error)}. Name linear layers, or all-linear.") from None
    if any(hasattr(layer, "lora_A") for layer in (lm.get_input_embeddings(), lm.get_output_embeddings())):
        raise UserError("LoRA can't adapt the embedding or the output layer. Take it out of the target modules.")
    add_token_rows(lm, rows if isinstance(rows, dict) else {next(iter(outer_layers(lm))): rows})


def _check_targets(lm: HFModel, targets: list[str]) -> None:
    """Refuses a target that matches nothing. peft passes over a misspelt one as long as another one matches."""
    others = other_parts(lm)
    names = [name for name, _ in (*lm.named_modules(), *lm.named_parameters()) if not is_within(name, others)]
    if any(name.endswith("experts.gate_up_proj") for name in names):
        names += ["gate_proj", "up_proj", "w1", "w2", "w3"]  # the names on disk, which peft translates
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            layers = [path for path, layer in lm.get_decoder().named_modules() if isinstance(layer, nn.Linear)]
            known = ", ".join(sorted({path.rpartition(".")[2] for path in layers}))
            raise UserError(f"model.lora.target_modules: the model has no {target}. It has {known}.")


def check_adapters_learn(lm: HFModel) -> None:
    """After a backward pass, refuses targets that got no gradient, as when a kernel reads a layer's weight directly."""
    adapters = {name: weight for name, weight in lm.named_parameters() if ".lora_B." in name and weight.requires_grad}
    target_of = {name: base_name(name).partition(".lora_B.")[0].rpartition(".")[2] for name in adapters}
    live = {target_of[name] for name, weight in adapters.items() if weight.grad is not None}
    if dead := set(target_of.values()) - live:
        raise UserError(
            f"The model never calls {', '.join(sorted(dead))}, so an adapter there can't learn. "
            f"Set model.lora.target_modules to [{','.join(sorted(live)) or 'all-linear'}]."
        )


def adapter_weights(
    lm: HFModel, config: ModelConfig, names: Collection[str], stored: dict[str, Loader], seed: int
) -> dict[str, Loader]:
    """Returns a loader for each named tensor that is an adapter's, or that the stored adapter holds in full.

    `stored` has the base model's loaders. A head that the adapter has untied is added there, as the embedding's copy.
    """
    path, held = config.lora.adapter_path, {}
    if path:
        with with_towers(lm):
            held = _open_adapter(path, stored_tensors(lm))
        embedding, *heads = (f"{layer}.weight" for layer in outer_layers(lm))
        if heads and embedding in stored and unties_embeddings(path, lm):
            stored.setdefault(heads[0], stored[embedding])
    loaders: dict[str, Loader] = {}
    for name in names:
        key = text_name(peft_name(name))
        if key in held:
            loaders[name] = partial(held.get, key)
        elif name.endswith(ROWS):  # they start as the layer's own
            weight, ids = name.removesuffix(ROWS) + "weight", owner_of(lm, name).tokens
            loaders[name] = partial(_rows_of, starting_weights(lm, config, [weight], seed)[weight], ids)
        elif is_adapter(name) and held:
            raise missing_weights(path, name)
        elif is_adapter(name):
            loaders[name] = partial(_fresh_adapter, name, lm.get_parameter(name).shape, seed)
    return loaders


def _open_adapter(path: str, names: Collection[str]) -> dict[str, LazyTensor]:
    """Returns a stored adapter's tensors by the `text_name` of their keys. `names` are those of the model's tensors."""
    adapter = open_weights(path, "adapter_model")
    known = {text_name(peft_name(name)) for name in names}
    outside_text = keys_of_other_parts(adapter)
    for key, tensor in adapter.items():
        if text_name(key) in known:
            continue
        if key in outside_text:
            # Training on text leaves a tower's adapters as they start, where B is zero and they change nothing.
            is_needed = ".lora_A." not in key and bool(tensor[...].any())
        else:
            is_needed = is_adapter(key)
        if is_needed:
            raise UserError(
                f"{path} holds {key}, which this model has no place for. Name the adapter's own base model in "
                "model.model_path, or merge the adapter into that and train the result."
            )
    return {text_name(key): tensor for key, tensor in adapter.items()}


def _rows_of(load: Loader, ids: Any) -> Tensor:
    weight = load()
    return torch.cat([weight[token : token + 1] for token in ids]).float()


def _fresh_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Draws a factor as peft does by default: A is uniform, as a linear layer is, and B is zero."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def merging_reader(lm: HFModel, read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """Wraps a reader of full tensors, so that it adds each weight's adapter to it."""
    adapted = {}  # the path of each adapted layer, by the base name of its weight
    for path, layer in lm.named_modules():
        if ADAPTER in getattr(layer, "lora_A", ()):
            attribute = getattr(layer, "parameter_name", "weight")  # an adapter on a bare parameter has its name
            adapted[base_name(f"{path}.{attribute}")] = path

    ties = tied_names(lm)

    def read_merged(name: str) -> Tensor:
        weight = read(name)
        if name.endswith(".weight") and hasattr(owner_of(lm, name), "token_adapter"):
            rows_name = name.removesuffix("weight") + ROWS
            rows, ids = read(ties.get(rows_name, rows_name)), lm.get_submodule(rows_name.rpartition(".")[0]).ids
            return weight.to(rows).index_copy(0, ids.to(rows.device), rows)
        path = adapted.get(base_name(name))
        if path is None:
            return weight
        factor_a = read(f"{path}.lora_A.{ADAPTER}.weight")
        factor_b = read(f"{path}.lora_B.{ADAPTER}.weight")
        layer = lm.get_submodule(path)
        weight = weight.to(factor_a.device, torch.float32)
        with (
            _holding(layer.get_base_layer(), name.rpartition(".")[2], weight),
            _holding(layer.lora_A[ADAPTER], "weight", factor_a),
            _holding(layer.lora_B[ADAPTER], "weight", factor_b),
        ):
            delta: Tensor = layer.get_delta_weight(ADAPTER)
        return weight + delta

    return read_merged


@contextmanager
def _holding(module: nn.Module, attribute: str, value: Tensor) -> Iterator[None]:
    """Puts a full tensor in the place of a sharded or meta parameter for a moment."""
    parameter = getattr(module, attribute)
    setattr(module, attribute, nn.Parameter(value, requires_grad=False))
    try:
        yield
    finally:
        setattr(module, attribute, parameter)
