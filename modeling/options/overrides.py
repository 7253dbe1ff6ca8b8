"""Applies `model.model_config` to a transformers model's config, and checks that it did just what was asked.

A stored run applies its overrides again when it resumes or exports, so what a release has accepted must stay accepted.
"""

import copy
import dataclasses
import itertools
import json
import logging
import re
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from isotrain.common.errors import Mistakes, UserError, brief, suggestion
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig, text_overrides

log = logging.getLogger(__name__)

Fields = dict[str, Any]

_OLD_ROPE_FIELDS = ("rope_scaling", "rope_theta", "rope_local_base_freq", "partial_rotary_factor")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_")  # how the names begin that a new scaling leaves alone
_MOST_LAYERS = 2000  # layers are built one by one, so only time would run out
_FEW_LAYERS = 8  # up to here, a list may have their number by chance, so its name must tell


def with_overrides(hf_config: HFConfig, stored: Fields, overrides: Fields) -> Any:
    """Builds the config again from its `stored` fields, so that those derived from an overridden one follow it."""
    try:
        return _with_overrides(hf_config, stored, overrides)
    except UserError as error:
        raise UserError(f"model.model_config: {error}") from None


def _with_overrides(hf_config: HFConfig, stored: Fields, overrides: Fields) -> Any:
    before = _fields_of(hf_config)
    own, by_part = _sort_by_part(hf_config, overrides)
    wanted: Fields = {}  # the whole value of each field that is set
    with Mistakes() as mistakes:
        for part, of_part in by_part.items():
            if not stored.get(part):  # an older layout, with the part's fields at the top
                stored = {name: value for name, value in stored.items() if name in before} | {part: before[part]}
            with mistakes.catching():
                wanted[part] = _fields_of(_with_overrides(getattr(hf_config, part), stored[part], of_part))
        wanted |= _wanted_fields(hf_config, stored, own)
    following = stored | _following_fields(hf_config, stored, wanted)

    changed = _build(hf_config, following, wanted)
    _check_wanted(hf_config, following, wanted, _fields_of(changed))
    _check_the_rest(hf_config, stored, wanted, _fields_of(changed))
    return changed


def _sort_by_part(hf_config: HFConfig, overrides: Fields) -> tuple[Fields, dict[str, Fields]]:
    """Returns the config's own overrides, and those of each config inside it. A text model's need no prefix."""
    parts = {name: part for name, part in vars(hf_config).items() if isinstance(part, PreTrainedConfig)}
    text_part = next((name for name, part in parts.items() if part is hf_config.get_text_config()), None)
    own: Fields = {}
    by_part: dict[str, Fields] = {}
    for name, value in overrides.items():
        first, _, rest = name.partition(".")
        if first in parts and (rest or isinstance(value, dict)):
            by_part.setdefault(first, {}).update({rest: value} if rest else value)
            continue
        if not text_part or _has_field(hf_config, first):
            own[name] = value
        if text_part and first not in parts and (name not in own or _has_field(parts[text_part], first)):
            by_part.setdefault(text_part, {})[name] = value
    return own, by_part


def _has_field(hf_config: HFConfig, name: str) -> bool:
    return _real_name(hf_config, name) in _fields_of(hf_config) or _is_of_rope(name, hf_config)


def _real_name(hf_config: HFConfig, name: str) -> str:
    aliases: dict[str, str] = {"torch_dtype": "dtype"} | hf_config.attribute_map
    return aliases.get(name, name)


def _wanted_fields(hf_config: HFConfig, stored: Fields, overrides: Fields) -> Fields:
    """Returns the whole value of each field that the overrides set, or set a part of."""
    known = stored | _fields_of(hf_config)
    if "rope_scaling" in stored:  # in a model's own code
        known["rope_scaling"] = getattr(hf_config, "rope_scaling", None)
    of_rope = {name: value for name, value in overrides.items() if _is_of_rope(name, hf_config)}
    wanted: Fields = {}
    with Mistakes() as mistakes:
        for name, value in overrides.items():
            if name not in of_rope:
                with mistakes.catching():
                    _set_field(wanted, name, value, hf_config, known)
        if of_rope:
            wanted |= _rope_fields(hf_config, of_rope)
    return wanted


def _set_field(wanted: Fields, name: str, value: Any, hf_config: HFConfig, known: Fields) -> None:
    first, *rest = name.split(".")
    field = _real_name(hf_config, first)
    if field not in known:
        raise UserError(f"a {hf_config.model_type} config has no field {name}.{suggestion(first, known)}")
    if field == "model_type" and value != hf_config.model_type:
        raise UserError("model_type can't be changed. Name another model, or a config.json in model.config_path.")
    if not rest:
        if field in wanted and wanted[field] != value:
            raise UserError(f"{name} and another override both set {field}. Keep one.")
        wanted[field] = value
        return

    section = wanted
    section.setdefault(field, known[field])
    *parents, last = [field, *rest]
    for parent in parents:
        if not isinstance(section.get(parent), dict | None):
            raise UserError(f"{parent} is a single value, so there is no {name}.")
        section[parent] = dict(section.get(parent) or {})
        section = section[parent]
    if last not in section and "rope" not in field:  # each kind of rope has fields of its own
        raise UserError(f"a {hf_config.model_type} config has no field {name}.{suggestion(last, section)}")
    section[last] = value


def _following_fields(hf_config: HFConfig, stored: Fields, wanted: Fields) -> Fields:
    """Returns the stored fields with an entry for each layer, as they must be for the wanted ones to take effect."""
    depth = _real_name(hf_config, "num_hidden_layers")
    layers = _fields_of(hf_config).get(depth)
    if not isinstance(layers, int) or not layers:
        return {}
    new_layers = wanted.get(depth, layers)
    if not isinstance(new_layers, int) or not 0 <= new_layers <= _MOST_LAYERS:
        raise UserError(f"{depth} must be a whole number up to {_MOST_LAYERS:,}, not {brief(new_layers)}.")
    others = {name: value for name, value in wanted.items() if name != depth}
    following: Fields = {}
    for name, value in stored.items():
        is_by_layer = isinstance(value, list) and len(value) == layers
        if is_by_layer and (re.search("layer|block", name) or layers > _FEW_LAYERS) and name not in wanted:
            following[name] = _resized(_derived_again(hf_config, stored, others, name), new_layers)

    has_same_types = (stored | following | wanted).get("layer_types") == stored.get("layer_types")
    if stored.get("per_layer_config") and not (has_same_types and new_layers == layers):
        uniform = _build(hf_config, stored | following | {"per_layer_config": None}, wanted)
        old_types = getattr(hf_config, "layer_types", None) or [None] * layers
        new_types = getattr(uniform, "layer_types", None) or [None] * new_layers
        following["per_layer_config"] = _per_layer_config(stored["per_layer_config"], old_types, new_types)
    return following


def _derived_again(hf_config: HFConfig, stored: Fields, wanted: Fields, name: str) -> Any:
    """Returns a stored list as the class derives it. As it is, it would win over a field like `max_window_layers`."""
    without = {field: value for field, value in stored.items() if field != name}
    try:
        before, after = (_fields_of(_build(hf_config, without, fields)).get(name) for fields in ({}, wanted))
    except UserError:  # the class can't do without it, or the overrides only fit another depth
        return stored[name]
    if after == before:
        return stored[name]
    if before != _fields_of(hf_config).get(name):
        raise UserError(f"the model has {name} of its own, which the overrides wouldn't change. Set that too.")
    return after


def _build(hf_config: HFConfig, stored: Fields, wanted: Fields) -> Any:
    """Leaves out the other spellings of the wanted fields, which a constructor may prefer."""
    fields = {name: value for name, value in stored.items() if _real_name(hf_config, name) not in wanted}
    if "rope_parameters" in wanted and _is_of_rope("rope_parameters", hf_config):
        kept = _fields_of(hf_config)
        fields = {name: value for name, value in fields.items() if name not in _OLD_ROPE_FIELDS or name in kept}
    try:
        changed = type(hf_config).from_dict(copy.deepcopy(fields | wanted))
    except Exception as error:
        one_line = " ".join(str(error).split())
        raise UserError(f"the result is not valid: {one_line[:300]}") from None
    changed.name_or_path = hf_config.name_or_path
    return changed


def _check_wanted(hf_config: HFConfig, stored: Fields, wanted: Fields, after: Fields) -> None:
    """Refuses an override that the config's class has overwritten or ignored."""
    for name, value in wanted.items():
        if name in after:
            _check_value(hf_config, name, _as_json(value), after[name])
        elif value != stored.get(name):  # the class turns it into other fields, if it reads it at all
            others = {field: item for field, item in wanted.items() if field != name}
            if _fields_of(_build(hf_config, stored, others)) == after:
                raise UserError(f"a {hf_config.model_type} config ignores {name}. Leave it out.")


def _check_value(hf_config: HFConfig, place: str, asked: Any, found: Any) -> None:
    """A class may fill in fields, and what is left null."""
    if isinstance(asked, dict) and isinstance(found, dict):
        found = {name.lstrip("0"): item for name, item in found.items()}  # layers' numbers are stored padded
        for name, item in asked.items():
            _check_value(hf_config, f"{place}.{name}", item, found.get(name.lstrip("0")))
    elif asked is not None and asked != found:
        raise UserError(
            f"{place} should be {brief(asked)}, but a {hf_config.model_type} config makes it {brief(found)}, "
            "given its other fields."
        )


def _check_the_rest(hf_config: HFConfig, stored: Fields, wanted: Fields, after: Fields) -> None:
    """Refuses a change that doesn't follow from the new values: one that also comes with the model's own values."""
    before = _fields_of(hf_config)
    moved = [name for name in before if name not in wanted and after.get(name) != before[name]]
    if not moved:
        return
    rebuilt = _fields_of(_build(hf_config, stored, {name: before[name] for name in wanted if name in before}))
    for name in moved:
        if rebuilt.get(name) != before[name]:
            change = f"{name} from {brief(before[name])} to {brief(after.get(name))}"
            raise UserError(f"it would also change {change}. Set that too.")
    log.info(f"model.model_config also changes what derives from it: {', '.join(moved)}.")


def _fields_of(hf_config: HFConfig) -> Fields:
    fields: Fields = _as_json(hf_config.to_dict())
    return {name: value for name, value in fields.items() if name not in ("_name_or_path", "transformers_version")}


def _as_json(value: Any) -> Any:
    """Returns a value as config.json would hold it: with lists for tuples, and text for a mapping's keys."""
    return json.loads(json.dumps(value, default=str))


def _resized(entries: list[Any], layers: int) -> list[Any]:
    """Returns a list for another depth. The first layers stay as they are, and further ones repeat them."""
    if entries == list(range(len(entries))):  # it holds the numbers of some layers, which happen to be all
        return list(range(layers))
    return list(itertools.islice(itertools.cycle(entries), layers))


def _per_layer_config(stored: dict[str, Any], old_types: list[Any], new_types: list[Any]) -> dict[int, Any]:
    """Returns the new layers' own fields: those of the layer that each repeats, or else of one of its type."""
    by_number = {int(number): fields for number, fields in stored.items()}
    changed = {}
    for number, layer_type in enumerate(new_types):
        original = number % len(old_types)
        if old_types[original] != layer_type and layer_type in old_types:
            original = old_types.index(layer_type)
        if original in by_number:
            changed[number] = by_number[original]
    return changed


# The rotary embedding, in the spellings of transformers 4 and 5


def _is_of_rope(name: str, hf_config: HFConfig) -> bool:
    """A model's own code may still keep transformers 4's fields, which are then like any others."""
    if _is_own_code(hf_config) and "rope_parameters" not in [field.name for field in dataclasses.fields(hf_config)]:
        return False
    has_rope = bool(getattr(hf_config, "rope_parameters", None))
    return has_rope and name.partition(".")[0] in ("rope_parameters", *_OLD_ROPE_FIELDS)


def _is_own_code(hf_config: HFConfig) -> bool:
    return not type(hf_config).__module__.startswith("transformers.")


def _rope_fields(hf_config: HFConfig, overrides: Fields) -> Fields:
    """Applies the overrides to `rope_parameters`, and refuses those that are replaced, or that the rope never reads."""
    rope = copy.deepcopy(hf_config.rope_parameters)
    written = []
    for name, value in overrides.items():
        for parameters, fields in _rope_changes(rope, name, value):
            for field, item in fields.items():
                field = "rope_type" if field == "type" else field  # its older name
                if field == "rope_type" and "type" in parameters:
                    parameters["type"] = item
                parameters[field] = item
                written.append((name, parameters, field, item))

    kinds = ["default", *ROPE_INIT_FUNCTIONS]
    for name, parameters, field, value in written:
        if parameters.get(field) != value:
            raise UserError(f"{name} is {brief(value)}, but another override replaces that. Keep one.")
        kind = parameters.get("rope_type", "default")
        if field == "rope_type" and kind not in kinds and not _is_own_code(hf_config):
            raise UserError(f"{name}: rope_type must be one of {', '.join(kinds)}, not {brief(kind)}.")
        usable = _usable_fields(hf_config, parameters)
        if usable and field not in usable and not field.startswith(_NOT_SCALING):
            hint = suggestion(field, usable) or " Set its rope_type too, or leave it out."
            raise UserError(f"{name}: the rope_type {kind} has no field {field}.{hint}")

    wanted = {"rope_parameters": rope}
    for name, before in _fields_of(hf_config).items():  # some configs keep a copy, which transformers may prefer
        if name in rope and rope[name] != hf_config.rope_parameters.get(name, before):
            wanted[name] = rope[name]
    return wanted


def _rope_changes(rope: Fields, name: str, value: Any) -> list[tuple[Fields, Fields]]:
    """Returns each set of parameters that an override applies to, with its new fields. Each type of layer may have one.

    A whole new scaling takes the old one out, as `rope_scaling` did in transformers 4.
    """
    by_type = {kind: parameters for kind, parameters in rope.items() if isinstance(parameters, dict)}
    sets = list(by_type.values()) or [rope]
    parameters = by_type.get("full_attention") if len(sets) > 1 else sets[0]  # which transformers 4's fields describe
    first, *path = name.split(".")
    if first == "rope_parameters" and by_type:
        if not path and isinstance(value, dict):
            return [change for kind in value for change in _rope_changes(rope, f"{name}.{kind}", value[kind])]
        parameters = by_type.get(path.pop(0)) if path else None
    elif first == "rope_local_base_freq":
        parameters, path = by_type.get("sliding_attention"), ["rope_theta", *path]
    elif first not in ("rope_parameters", "rope_scaling"):
        path = [first, *path]

    if parameters is None or len(path) > 1 or not (path or isinstance(value, dict | None)):
        places = " or ".join(f"rope_parameters.{kind}" for kind in by_type) or "rope_parameters"
        raise UserError(f"{name} doesn't fit this model's rope. Set a field of {places}.")
    if path == [first]:  # it stands for all the layers that have had the same value
        return [(each, {first: value}) for each in sets if each.get(first) == parameters.get(first)]
    if path:
        return [(parameters, {path[0]: value})]
    for field in [field for field in parameters if not field.startswith(_NOT_SCALING)]:
        del parameters[field]
    parameters["rope_type"] = "default"
    return [(parameters, value or {})]


def _usable_fields(hf_config: HFConfig, parameters: dict[str, Any]) -> set[str]:
    """Returns the fields of a kind of scaling, or none if transformers doesn't know it.

    Its validation has the list, but only logs a field that is not on it.
    """
    usable: set[str] = set()

    def record(kind: str, received: set[str], *known: set[str] | None, **more: set[str] | None) -> None:
        for names in (*known, *more.values()):
            usable.update(names or ())

    config = copy.copy(hf_config)
    config._check_received_keys = record
    validate = getattr(config, f"_validate_{parameters.get('rope_type')}_rope_parameters", None)
    if validate:
        with suppress(Exception):  # a field is missing, which building the config reports
            validate(dict(parameters), ignore_keys=config.ignore_keys_at_rope_validation)
    return usable


# What the run makes of them


def check_overrides_kept(config: ModelConfig, built: HFConfig) -> None:
    """Refuses an override that setting the run up has replaced. The tokens that a run adds may grow its embedding."""
    causes = {
        "vocab_size": "the embedding needs a row for each of the tokenizer's tokens",
        "pad_token_id": "a reward model pads with a token of the tokenizer that never ends a text",
        "tie_word_embeddings": "the adapter holds the embedding and the output layer apart",
    }
    for field, cause in causes.items():
        asked = text_overrides(config).get(field)
        found = getattr(built.get_text_config(), field, asked)
        if asked not in (None, found) and not (field == "vocab_size" and asked >= len(load_tokenizer(config))):
            raise UserError(f"model.model_config.{field} is {asked}, but the model gets {found}, since {cause}.")


def overridden_stop_ids(config: ModelConfig) -> list[int]:
    """Returns the ids that the recipe gives as `eos_token_id`. The source's generation config would hide them."""
    ids = text_overrides(config).get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())
