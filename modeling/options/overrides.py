"""Applies `model.model_config` to a transformers model's config, and checks that it did just what was asked."""

import copy
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from isotrain.common.errors import Mistakes, UserError, brief, suggestion
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.edges.hf_config import HFConfig

log = logging.getLogger(__name__)

Fields = dict[str, Any]
Edits = list[tuple[str, Any]]  # dotted places in a config, each with its new value

_ROPE = "rope_parameters"
_OLD_ROPE_FIELDS = ("rope_scaling", "rope_theta", "partial_rotary_factor")  # of transformers 4
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_")  # how the names begin that a new scaling leaves alone
_FEW_LAYERS = 8  # up to here, a list may have their number by chance, so its name must tell


def with_overrides(hf_config: HFConfig, stored: Fields, overrides: Fields) -> HFConfig:
    """Builds the config again from its `stored` fields, so that those derived from an overridden one follow it."""
    before, fields = _fields_of(hf_config), _fields_of(hf_config)
    edits: Edits = []
    own, by_part = _sort_by_part(hf_config, overrides)
    for part, of_part in by_part.items():
        if not stored.get(part):  # an older layout, with the part's fields at the top
            stored = {name: value for name, value in stored.items() if name in before} | {part: before[part]}
        own[part] = _fields_of(with_overrides(getattr(hf_config, part), stored[part], of_part))
    with Mistakes() as mistakes:
        for name, value in own.items():
            with mistakes.catching():
                edits += _apply(hf_config, fields, name, value)

    edited = {place.partition(".")[0] for place, _ in edits}
    wanted = {name: value for name, value in fields.items() if name in edited or value != before[name]}
    changed = _build(hf_config, stored | _layer_lists(hf_config, stored, wanted), wanted)
    _check_wanted(changed, [*edits, *wanted.items()])
    _check_rope_reads(changed, edits)
    _check_the_rest(hf_config, stored, wanted, _fields_of(changed))
    return changed


def _refusal(message: str) -> UserError:
    return UserError(f"model.model_config: {message}")


def _fields_of(hf_config: HFConfig) -> Fields:
    """Returns the fields as config.json would hold them: with lists for tuples, and text for a mapping's keys."""
    fields: Fields = json.loads(json.dumps(hf_config.to_dict(), default=str))
    if _ROPE in fields and _has_old_rope(hf_config):
        fields["rope_scaling"] = copy.deepcopy(fields[_ROPE])
    return {name: value for name, value in fields.items() if name not in ("_name_or_path", "transformers_version")}


def _real_name(hf_config: HFConfig, name: str) -> str:
    aliases: dict[str, str] = {"torch_dtype": "dtype"} | hf_config.attribute_map
    return aliases.get(name, name)


def _sort_by_part(hf_config: HFConfig, overrides: Fields) -> tuple[Fields, dict[str, Fields]]:
    """Returns the config's own overrides, and those of each config inside it. A text model's need no prefix."""
    parts = {name: part for name, part in vars(hf_config).items() if isinstance(part, PreTrainedConfig)}
    text = next((name for name, part in parts.items() if part is hf_config.get_text_config()), None)
    own: Fields = {}
    by_part: dict[str, Fields] = {}
    for name, value in overrides.items():
        first, _, rest = name.partition(".")
        if first in parts and (rest or isinstance(value, dict)):
            by_part.setdefault(first, {}).update({rest: value} if rest else value)
            continue
        if not text or _has_field(hf_config, first):
            own[name] = value
        if text and (name not in own or _has_field(parts[text], first)):
            by_part.setdefault(text, {})[name] = value
    return own, by_part


def _has_field(hf_config: HFConfig, name: str) -> bool:
    return _real_name(hf_config, name) in _fields_of(hf_config) or _is_of_rope(hf_config, name)


def _apply(hf_config: HFConfig, fields: Fields, name: str, value: Any) -> Edits:
    """Writes one override into the fields, and returns the places that it set."""
    first, dot, rest = name.partition(".")
    if first == "model_type" and value != hf_config.model_type:
        raise _refusal("model_type can't be changed. Name another model, or a config.json in model.config_path.")
    edits = [(_real_name(hf_config, first) + dot + rest, value)]
    if _is_of_rope(hf_config, first):
        edits = _rope_edits(fields, name, value)
    for place, item in edits:
        section, path = fields, place.split(".")
        for depth, key in enumerate(path):
            if key not in section and not (depth and "rope" in path[0]):  # each kind of rope has fields of its own
                raise _refusal(f"a {hf_config.model_type} config has no field {name}.{suggestion(key, section)}")
            if depth == len(path) - 1:
                section[key] = copy.deepcopy(item)
            elif isinstance(section.get(key), dict | None):
                section[key] = section.get(key) or {}
                section = section[key]
            else:
                raise _refusal(f"{key} is a single value, so there is no {name}.")
    return edits


def _build(hf_config: HFConfig, stored: Fields, wanted: Fields) -> HFConfig:
    """Leaves out the other spellings of the wanted fields, which a constructor may prefer."""
    replaced = set(wanted)
    if _ROPE in wanted:
        replaced |= set(_OLD_ROPE_FIELDS) - _fields_of(hf_config).keys()
    fields = {name: value for name, value in stored.items() if _real_name(hf_config, name) not in replaced}
    try:
        changed = type(hf_config).from_dict(copy.deepcopy(fields | wanted))
    except Exception as error:
        raise _refusal(f"the result is not valid: {' '.join(str(error).split())[:300]}") from None
    changed.name_or_path = hf_config.name_or_path
    return changed


def _layer_lists(hf_config: HFConfig, stored: Fields, wanted: Fields) -> Fields:
    """Returns the stored lists with an entry for each layer, as they must be for the wanted fields to take effect.

    At another depth the first layers stay as they are, and further ones repeat them.
    """
    depth = _real_name(hf_config, "num_hidden_layers")
    layers = _fields_of(hf_config).get(depth)
    others = {name: value for name, value in wanted.items() if name != depth}
    lists = {}
    for name, entries in stored.items():
        if name in wanted or not (entries and isinstance(entries, list) and len(entries) == layers):
            continue
        if re.search("layer|block", name) or layers > _FEW_LAYERS:
            entries = _derived_again(hf_config, stored, others, name)
            is_numbers = entries == list(range(len(entries)))  # of some layers, which happen to be all
            endless = itertools.count() if is_numbers else itertools.cycle(entries)
            lists[name] = list(itertools.islice(endless, wanted.get(depth, layers)))
    return lists


def _derived_again(hf_config: HFConfig, stored: Fields, wanted: Fields, name: str) -> Any:
    """Returns a stored list as the class derives it. As it is, it would win over a field like `max_window_layers`."""
    without = {field: value for field, value in stored.items() if field != name}
    try:
        before, after = (_fields_of(_build(hf_config, without, fields)).get(name) for fields in ({}, wanted))
    except UserError:  # the class can't do without it, or the overrides only fit another depth
        return stored[name]
    if after != before != _fields_of(hf_config).get(name):
        raise _refusal(f"the model has {name} of its own, which the overrides wouldn't change. Set that too.")
    return stored[name] if after == before else after


def _check_wanted(changed: HFConfig, edits: Edits) -> None:
    """Refuses a value that another override or the config's class has replaced. A class may fill in what is null."""
    found = dict(_leaves(list(_fields_of(changed).items())))
    for place, asked in _leaves(edits):
        if asked is not None and asked != found.get(place):
            raise _refusal(
                f"{place} should be {brief(asked)}, but a {changed.model_type} config makes it "
                f"{brief(found.get(place))}, given its other fields and overrides."
            )


def _leaves(edits: Edits) -> Iterator[tuple[str, Any]]:
    """Yields each single value with its dotted place. Layers' numbers are stored padded, and yielded plain."""
    for place, value in edits:
        if isinstance(value, dict):
            yield from _leaves([(f"{place}.{name}", item) for name, item in value.items()])
        else:
            yield re.sub(r"\.0+(?=\d)", ".", place), value


def _check_the_rest(hf_config: HFConfig, stored: Fields, wanted: Fields, after: Fields) -> None:
    """Refuses a change that doesn't follow from the new values: one that also comes with the model's own values."""
    before = _fields_of(hf_config)
    has_other_layers = any(after.get(name) != before.get(name) for name in ("num_hidden_layers", "layer_types"))
    if has_other_layers and stored.get("per_layer_config") and "per_layer_config" not in wanted:
        raise _refusal("the model's per_layer_config is for its own layers, which would change. Set that too.")
    moved = [name for name in before if name not in wanted and after.get(name) != before[name]]
    if not moved:
        return
    rebuilt = _fields_of(_build(hf_config, stored, {name: before[name] for name in wanted}))
    for name in moved:
        if rebuilt.get(name) != before[name]:
            change = f"{name} from {brief(before[name])} to {brief(after.get(name))}"
            raise _refusal(f"it would also change {change}. Set that too.")
    log.info(f"model.model_config also changes what derives from it: {', '.join(moved)}.")


# The rotary embedding, in the spellings of transformers 4 and 5


def _has_old_rope(hf_config: HFConfig) -> bool:
    """A model's own code may still keep transformers 4's fields, which are then like any others."""
    is_own_code = not type(hf_config).__module__.startswith("transformers.")
    return is_own_code and _ROPE not in [field.name for field in dataclasses.fields(hf_config)]


def _is_of_rope(hf_config: HFConfig, name: str) -> bool:
    return name in (_ROPE, *_OLD_ROPE_FIELDS) and bool(getattr(hf_config, _ROPE, None)) and not _has_old_rope(hf_config)


def _rope_edits(fields: Fields, name: str, value: Any) -> Edits:
    """Returns the places in `rope_parameters` that an override stands for. Each type of layer may have its own rope.

    A whole new scaling takes the old one out, as `rope_scaling` did in transformers 4.
    """
    ropes = {f"{_ROPE}.{kind}": rope for kind, rope in fields[_ROPE].items() if isinstance(rope, dict)}
    ropes = ropes or {_ROPE: fields[_ROPE]}
    main = f"{_ROPE}.full_attention" if len(ropes) > 1 else min(ropes)  # which transformers 4's fields describe
    first, dot, rest = name.partition(".")
    place = {_ROPE: _ROPE, "rope_scaling": main}.get(first, f"{main}.{first}") + dot + rest
    if place in ropes and isinstance(value, dict | None):
        for field in [field for field in ropes[place] if not field.startswith(_NOT_SCALING)]:
            del ropes[place][field]
        ropes[place]["rope_type"], value = "default", value or {}
    if place in (_ROPE, *ropes) and isinstance(value, dict):
        return [edit for field, item in value.items() for edit in _rope_edits(fields, f"{place}.{field}", item)]

    owner, _, field = place.rpartition(".")
    if owner not in ropes or isinstance(value, dict):
        raise _refusal(f"{name} doesn't fit this model's rope. Set a field of {' or '.join(ropes)}.")
    places = [place]
    if field in ("type", "rope_type"):  # the first is its older name
        kinds = ["default", *ROPE_INIT_FUNCTIONS]
        if value not in kinds:
            raise _refusal(f"{name}: rope_type must be one of {', '.join(kinds)}, not {brief(value)}.")
        places = [f"{owner}.{spelling}" for spelling in ("type", "rope_type") if spelling in ropes[owner]]
    elif field == name:  # it stands for all the layers that have had the same value
        places = [f"{other}.{field}" for other, rope in ropes.items() if rope.get(field) == ropes[owner].get(field)]
    if owner == _ROPE and field in fields:  # some configs keep a copy, which transformers may prefer
        places.append(field)
    return [(place, value) for place in places]


def _check_rope_reads(changed: HFConfig, edits: Edits) -> None:
    """Refuses a field that its kind of rope never reads. transformers' private check has the list, but only logs."""
    written = {place.rpartition(".")[2] for place, _ in edits if place.startswith(f"{_ROPE}.")}

    def check(kind: str, received: set[str], *known: set[str] | None, **more: set[str] | None) -> None:
        usable = {name for names in (*known, *more.values()) for name in names or ()}
        for field in (received & written) - usable - {"type"}:
            if not field.startswith(_NOT_SCALING):
                hint = suggestion(field, usable) or " Set its rope_type too, or leave it out."
                raise _refusal(f"the rope_type {kind} has no field {field}.{hint}")

    if written:
        config = copy.copy(changed)
        config._check_received_keys = check
        config.validate_rope()


# What the run makes of them


def check_overrides_kept(config: ModelConfig, built: HFConfig) -> None:
    """Refuses an override that setting the run up has replaced. The tokens that a run adds may grow its embedding."""
    causes = {
        "vocab_size": "the embedding needs a row for each of the tokenizer's tokens",
        "pad_token_id": "a reward model pads with a token of the tokenizer that never ends a text",
        "tie_word_embeddings": "the adapter holds the embedding and the output layer apart",
    }
    for field, cause in causes.items():
        asked = _text_override(config, field)
        found = getattr(built.get_text_config(), field, asked)
        if asked not in (None, found) and not (field == "vocab_size" and asked >= len(load_tokenizer(config))):
            raise UserError(f"model.model_config.{field} is {asked}, but the model gets {found}, since {cause}.")


def overridden_stop_ids(config: ModelConfig) -> list[int]:
    """Returns the ids that the recipe gives as `eos_token_id`. The source's generation config would hide them."""
    ids = _text_override(config, "eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _text_override(config: ModelConfig, field: str) -> Any:
    overrides = config.model_config
    return overrides.get(field, overrides.get(f"text_config.{field}"))
