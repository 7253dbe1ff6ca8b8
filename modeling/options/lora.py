"""LoRA through peft. The layers are peft's, put into the plain model in place; names, seeds and merging are here."""

import copy
import functools
import json
import logging
import math
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.common.errors import UserError, brief, import_extra, reason
from isotrain.common.hub_models import model_folder
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import LoraConfig
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import (
    ADAPTER,
    ROWS,
    TEXT_MODEL,
    HFModel,
    base_name,
    bypassed_layers,
    is_adapter,
    is_within,
    keys_of_other_parts,
    meta_parameters,
    outer_layers,
    owner_of,
    peft_name,
    set_precision,
    stored_tensors,
    text_name,
    tied_names,
    vocabulary_layers,
)
from isotrain.modeling.edges.weights import LazyTensor, Loader, missing_weights, open_weights
from isotrain.modeling.options.multimodal import other_parts, with_towers

log = logging.getLogger(__name__)

_STARTING_ADAPTER = "start"  # the frozen twin of the adapter that trains, which serves as a reference
# These settings of a stored adapter are known to work. Any other must be as in plain LoRA.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|target_(modules|parameters)|exclude_modules"
    r"|layers_to_transform|modules_to_save|ensure_weight_tying|trainable_token_indices|fan_in_fan_out|eva_config"
    r"|base_model_name_or_path|revision|task_type|inference_mode|auto_mapping|peft_version"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, change the base weights


def import_peft(needed_by: str = "model.lora.enable") -> ModuleType:
    with suppress(UserError):  # peft would import it too, if it is installed
        import_bitsandbytes()
    return import_extra("peft", needed_by, "peft")


@functools.cache
def import_bitsandbytes() -> ModuleType:
    """Hides the package `kernels` during the import.

    On a CPU with AVX-512's bf16, as on many GPU hosts, bitsandbytes asks the hub through it for an inference kernel
    that training never uses. Every rank would make that call.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that the kernel is missing
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_extra("bitsandbytes.functional", "model.lora.quantize", "bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def add_lora(lm: HFModel, config: LoraConfig) -> None:
    """Adds adapters to a meta model in place, and freezes what doesn't train along with them."""
    if config.quantize:
        import_bitsandbytes()  # so that its lack shows before the weights are downloaded
    held = _stored_shapes(config.adapter_path) if config.adapter_path else {}
    linear = {name: layer for name, layer in lm.named_modules() if isinstance(layer, nn.Linear)}
    if config.adapter_path:
        settings = load_settings(config.adapter_path)
        settings.inference_mode, settings.init_lora_weights = False, True
        targets = settings.target_modules
        if isinstance(targets, str) and "language_model" in targets and _is_text_model_alone(lm):
            # The pattern is written for the whole model's names, so the layers in the file take its place.
            settings.target_modules = {name for name in linear if _key(f"{name}.lora_A.weight") in held}
            settings.exclude_modules = None
    else:
        is_all = config.target_modules == ["all-linear"]
        targets = "all-linear" if is_all else _checked_targets(lm, config.target_modules)
        settings = import_peft().LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets)
        # Some routers pass for linear layers, but return more than a matmul's result.
        routers = [name for name, layer in linear.items() if "Router" in type(layer).__name__]
        settings.exclude_modules = routers + (bypassed_layers(lm) if is_all else []) or None
        exclude_parts(settings, other_parts(lm))
    settings.lora_dropout = config.dropout
    settings.task_type = "SEQ_CLS" if hasattr(lm, "score") else "CAUSAL_LM"
    inject(lm, settings)

    # A reward model's head trains in full. So does what the starting adapter holds in full, to be in the new one too.
    for name, parameter in lm.named_parameters(remove_duplicate=False):
        if name.startswith("score.") or _key(name) in held:
            parameter.requires_grad_(True)


def _checked_targets(lm: HFModel, targets: list[str]) -> list[str]:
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
    return targets


def exclude_parts(settings: Any, paths: list[str]) -> None:
    """Keeps an adapter off all that lies under `paths`, where layers may be named as in the text model."""
    if not paths:
        return
    excluded = settings.exclude_modules or []
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded)]
    parts = [rf"{re.escape(path)}(\..*)?" for path in paths]
    settings.exclude_modules = "|".join(patterns + [part for part in parts if part not in excluded])


def rename_layers(settings: Any, rename: Callable[[str], str]) -> None:
    """Applies a function to each name of a layer in an adapter's settings."""
    for field in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        names = getattr(settings, field)
        if isinstance(names, list | set):
            setattr(settings, field, type(names)(map(rename, names)))
    settings.rank_pattern = {rename(name): rank for name, rank in settings.rank_pattern.items()}
    settings.alpha_pattern = {rename(name): alpha for name, alpha in settings.alpha_pattern.items()}


def _is_text_model_alone(lm: HFModel) -> bool:
    return not any(TEXT_MODEL in name for name, _ in lm.named_parameters())


def inject(lm: HFModel, settings: Any) -> None:
    """Has peft put an adapter's layers into the model, with their parameters on the meta device."""
    peft = import_peft()
    if _is_text_model_alone(lm):  # the settings may name a whole multimodal model's layers
        rename_layers(settings, lambda name: text_name(name.replace(re.escape(TEXT_MODEL), "")))
        if isinstance(settings.exclude_modules, str):
            settings.exclude_modules = settings.exclude_modules.replace(re.escape(TEXT_MODEL), "")
    settings.modules_to_save = None  # what trains in full is a plain parameter here, not a copy in a wrapper
    rows, settings.trainable_token_indices = settings.trainable_token_indices or {}, None
    try:
        with meta_parameters(), warnings.catch_warnings(action="ignore"):  # about settings that peft mends itself
            peft.inject_adapter_in_model(settings, lm, ADAPTER)
    except ValueError as error:
        if "lora_dropout" in str(error):
            raise UserError("peft has no dropout for adapters on experts: set model.lora.dropout to 0.") from None
        raise UserError(f"model.lora.target_modules: {reason(error)}. Name linear layers, or all-linear.") from None
    if any(hasattr(layer, "lora_A") for layer in (lm.get_input_embeddings(), lm.get_output_embeddings())):
        raise UserError("LoRA can't adapt the embedding or the output layer. Take it out of the target modules.")
    _add_token_rows(lm, rows if isinstance(rows, dict) else {next(iter(outer_layers(lm))): rows})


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


# New tokens. For peft's `trainable_token_indices` it wraps the layer, which would cost the chunked head. Here the layer
# stays a plain one, and each call writes the rows in.


def train_tokens(lm: HFModel, has_grown: bool, has_new: bool, unseen: list[int]) -> None:
    """Lets a model with adapters learn tokens: new ones in whole layers, and `unseen` ones in rows of their own."""
    if has_grown or has_new:
        log.info("The vocabulary has new tokens, so the embedding and the output layer train along with the adapters.")
        # Every layer that has grown trains, so that the adapter has it.
        for layer in vocabulary_layers(lm) if has_grown else outer_layers(lm).values():
            layer.requires_grad_(True)
    if trained_rows(lm) and any(layer.weight.requires_grad for layer in outer_layers(lm).values()):
        raise UserError("The adapter holds single rows of an embedding that would train whole. Train its merged model.")
    if unseen and not trained_rows(lm) and not lm.get_input_embeddings().weight.requires_grad:
        log.info(f"The rows of {len(unseen)} special token(s) train along with the adapters, so that answers end.")
        _add_token_rows(lm, dict.fromkeys(outer_layers(lm), unseen))


def trained_rows(lm: HFModel) -> dict[str, list[int]]:
    layers = {path: layer for path, layer in outer_layers(lm).items() if hasattr(layer, "token_adapter")}
    return {path.rpartition(".")[2]: layer.token_adapter.tokens for path, layer in layers.items()}


class _TokenAdapter(nn.Module):
    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.tokens = ids
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(ids), width, device="meta"))


def _add_token_rows(lm: HFModel, ids_by_layer: dict[str, list[int]]) -> None:
    """Takes the layers by the last part of their names. A head that is tied shares the embedding's rows."""
    ids_by_layer = {path.rpartition(".")[2]: ids for path, ids in ids_by_layer.items()}
    adapters: dict[nn.Parameter, _TokenAdapter] = {}
    for path, layer in outer_layers(lm).items():
        if ids := ids_by_layer.get(path.rpartition(".")[2]):
            adapters.setdefault(layer.weight, _TokenAdapter(ids, layer.weight.shape[1]))
        if layer.weight in adapters:
            layer.token_adapter = adapters[layer.weight]
            layer.register_forward_pre_hook(_write_rows)
            layer.register_forward_hook(_drop_alias, always_call=True)


def _write_rows(layer: Any, inputs: Any) -> None:
    """For this call, the weight is an alias of the frozen one, through which the gradient reaches the rows."""
    rows = layer.token_adapter.trainable_tokens_delta.to(layer.weight.dtype)
    vars(layer)["weight"] = layer.weight.data.index_copy_(0, layer.token_adapter.ids, rows)


def _drop_alias(layer: Any, inputs: Any, output: Any) -> None:
    vars(layer).pop("weight", None)


# The model as it started, which serves as a reference


def keep_starting_adapter(lm: HFModel, dtype: torch.dtype) -> None:
    """Adds a frozen twin of the adapter, which loads from the same file.

    Injecting a second adapter would take peft a time that is quadratic in the layers.
    """
    for layer in _adapted_layers(lm).values():
        for field in (*layer.adapter_layer_names, *layer.other_param_names):
            by_adapter = getattr(layer, field)
            if ADAPTER in by_adapter:
                by_adapter[_STARTING_ADAPTER] = copy.deepcopy(by_adapter[ADAPTER])
        layer.lora_A[_STARTING_ADAPTER].requires_grad_(False)
        layer.lora_B[_STARTING_ADAPTER].requires_grad_(False)
    set_precision(lm, dtype)


@contextmanager
def as_it_started(lm: HFModel) -> Iterator[None]:
    """Runs the model with the starting adapter, or with none if training began with a fresh one.

    It sets peft's private field, since the public switches also change `requires_grad`, which FSDP has noted.
    """
    layers = _adapted_layers(lm).values()
    for layer in layers:
        layer._active_adapter = [_STARTING_ADAPTER]  # a layer passes over an adapter that it doesn't have
    try:
        yield
    finally:
        for layer in layers:
            layer._active_adapter = [ADAPTER]


def _adapted_layers(lm: HFModel) -> dict[str, Any]:
    return {path: layer for path, layer in lm.named_modules() if hasattr(layer, "lora_A")}


# Stored adapters


def load_settings(path: str) -> Any:
    """Returns a stored adapter's settings, if it is plain LoRA."""
    peft = import_peft()
    try:
        folder = model_folder(path, "model.lora.adapter_path")
        stored = json.loads(Path(folder, "adapter_config.json").read_bytes())
        plain = peft.LoraConfig().to_dict()
        if stored.get("init_lora_weights") in _PLAIN_STARTS:
            del stored["init_lora_weights"]
        changed = [name for name, value in stored.items() if value and value != plain.get(name)]
        variants = [f"{name} {brief(stored[name])}" for name in changed if not _KNOWN.fullmatch(name)]
        if not variants:
            return peft.PeftConfig.from_pretrained(folder)
    except (ValueError, OSError, TypeError, AttributeError) as error:
        raise UserError(
            f"model.lora.adapter_path: can't read the settings of {path}: {reason(error)}. Name an adapter's folder."
        ) from None
    raise UserError(
        f"model.lora.adapter_path: {path} is not plain LoRA ({', '.join(variants)}). "
        "Merge it into its base model, and name that in model.model_path."
    )


def _key(name: str) -> str:
    """Returns a parameter's key in the file of a text model alone, by which files and models of either kind match."""
    return text_name(peft_name(name))


def _stored_shapes(path: str) -> dict[str, list[int]]:
    """Returns the shapes in an adapter's file by `_key`. A faulty file is reported when the weights load."""
    with suppress(UserError):
        return {text_name(key): tensor.get_shape() for key, tensor in open_weights(path, "adapter_model").items()}
    return {}


def embedding_rows(path: str, lm: HFModel) -> int:
    """Returns the rows of the embedding or the head that an adapter holds in full, or 0 if it has neither."""
    shapes = _stored_shapes(path)
    return max(shapes.get(_key(f"{name}.weight"), [0])[0] for name in outer_layers(lm))


def _unties_embeddings(path: str, lm: HFModel) -> bool:
    """peft gives each of `modules_to_save` a copy of its own, so a tied embedding and head train apart."""
    settings = load_settings(path)
    in_full = tuple(settings.modules_to_save or ())
    return not settings.ensure_weight_tying and any(name.endswith(in_full) for name in outer_layers(lm))


def adapted_config(hf_config: HFConfig, lm: HFModel, path: str) -> HFConfig:
    """Returns a copy of the config, with its embedding and head untied if the adapter holds them apart."""
    hf_config = copy.deepcopy(hf_config)
    for part in (hf_config, hf_config.get_text_config()):
        if getattr(part, "tie_word_embeddings", False) and _unties_embeddings(path, lm):
            part.tie_word_embeddings = False
    return hf_config


def adapter_weights(
    lm: HFModel, path: str | None, names: Collection[str], base: dict[str, Loader], seed: int
) -> dict[str, Loader]:
    """Returns a loader for each named tensor that is an adapter's, or that the adapter in `path` holds in full.

    `base` has the base model's loaders. A head that the adapter has untied is added there, as the embedding's copy.
    """
    held = _open_adapter(path, lm) if path else {}
    embedding, *heads = (f"{layer}.weight" for layer in outer_layers(lm))
    if path and heads and embedding in base and _unties_embeddings(path, lm):
        base.setdefault(heads[0], base[embedding])
    loaders: dict[str, Loader] = {}
    for name in names:
        if _key(name) in held:
            loaders[name] = partial(held.get, _key(name))
        elif name.endswith(ROWS) and (load := base.get(name.removesuffix(ROWS) + "weight")):
            loaders[name] = partial(_rows_of, load, owner_of(lm, name).tokens)  # they start as the layer's own
        elif is_adapter(name) and held:
            raise missing_weights(path, name)
        elif ".lora_" in name:
            loaders[name] = partial(_fresh_adapter, name, lm.get_parameter(name).shape, seed)
    return loaders


def _open_adapter(path: str, lm: HFModel) -> dict[str, LazyTensor]:
    """Returns a stored adapter's tensors by `_key`, and refuses one that matters and has no place in the model."""
    adapter = open_weights(path, "adapter_model")
    with with_towers(lm):
        known = set(map(_key, stored_tensors(lm)))
    outside_text = keys_of_other_parts(adapter)
    for key in [key for key in adapter if text_name(key) not in known]:
        # Training on text leaves a tower's adapters as they start, where B is zero and they change nothing.
        matters = (".lora_A." not in key and adapter[key][...].any()) if key in outside_text else is_adapter(key)
        if matters:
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


# Merging


def merging_reader(lm: HFModel, read: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
    """Wraps a reader of full tensors, so that it adds each weight's adapter to it."""
    layers, ties = _adapted_layers(lm), tied_names(lm)
    # An adapter on a bare parameter has that parameter's name.
    paths = {base_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}"): path for path, layer in layers.items()}

    def read_merged(name: str) -> Tensor:
        weight = read(name)
        owner: Any = owner_of(lm, name)
        if name.endswith(".weight") and hasattr(owner, "token_adapter"):
            rows_name = name.removesuffix("weight") + ROWS
            rows = read(ties.get(rows_name, rows_name))
            return weight.to(rows).index_copy(0, owner.token_adapter.ids.to(rows.device), rows)
        path = paths.get(base_name(name))
        if path is None:
            return weight
        layer = layers[path]
        factor_a, factor_b = read(f"{path}.lora_A.{ADAPTER}.weight"), read(f"{path}.lora_B.{ADAPTER}.weight")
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
