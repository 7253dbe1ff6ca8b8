"""`train.optimizer.lr_scales`: which entry applies to each parameter, and freezing those whose factor is 0."""

import logging

from torch import nn

from isotrain.common.errors import UserError
from isotrain.configs.schema import LrScale
from isotrain.modeling.edges.meta_model import HFModel, base_name, is_adapter, tied_names
from isotrain.modeling.options.multimodal import with_towers

log = logging.getLogger(__name__)

_KEY = "train.optimizer.lr_scales"


def _all_parameters(lm: HFModel) -> dict[str, nn.Parameter]:
    """An entry may freeze a multimodal model's tower, though that never trains, so its parameters are here too."""
    with with_towers(lm):
        return dict(lm.named_parameters(remove_duplicate=False))


def _match_scales(lm: HFModel, scales: list[LrScale]) -> dict[str, LrScale]:
    """Returns the last entry that matches each parameter, by its name. A tied one goes by any of its names."""
    names = list(_all_parameters(lm))
    ties = tied_names(lm)
    matches = {}
    for scale in scales:
        found = [name for name in names if scale.text in name or scale.text in base_name(name)]
        if not found:
            raise UserError(
                f"{_KEY}: no parameter's name holds {scale.text}. "
                f"The names look like {names[0]}, {names[len(names) // 2]} and {names[-1]}."
            )
        for name in found:
            matches[ties.get(name, name)] = scale
    for scale in scales:
        if scale not in matches.values():
            raise UserError(
                f"{_KEY}: later entries override {scale} wherever it matches. Put narrow entries after wide ones, "
                "and give weights that are tied, as the embedding and lm_head may be, only one."
            )
    return matches


def freeze(lm: HFModel, scales: list[LrScale], has_lora: bool) -> None:
    """Freezes the parameters whose factor is 0. It comes before sharding, which notes what trains."""
    parameters = _all_parameters(lm)
    for name, scale in _match_scales(lm, scales).items():
        parameter = parameters[name]
        if scale.factor or not parameter.requires_grad:
            continue
        if has_lora and not is_adapter(name):
            raise UserError(
                f"{_KEY}: {scale} would freeze {name}, which has to train along with the adapters. "
                "Narrow the entry, or give it a factor above 0."
            )
        parameter.requires_grad_(False)


def lr_factors(lm: HFModel, scales: list[LrScale]) -> dict[str, float]:
    """Returns the factor of each parameter that trains. It logs what each entry matches, as that may surprise."""
    factors = {name: 1.0 for name, parameter in lm.named_parameters() if parameter.requires_grad}
    if not factors:
        raise UserError(f"{_KEY} freezes every parameter. An entry matches any name that holds its text.")
    parameters, matches, ties = _all_parameters(lm), _match_scales(lm, scales), tied_names(lm)
    for scale in scales:
        names = [name for name in matches if matches[name] == scale and (name in factors or not scale.factor)]
        if not names:
            raise UserError(f"{_KEY}: {scale} matches only frozen weights. With LoRA, name adapters, as in lora_B=4.")
        if scale.factor:
            factors |= dict.fromkeys(names, scale.factor)
        size = sum(parameters[name].numel() for name in names)
        tied = "".join(f", with the tied {name}" for name, first in ties.items() if first in names)
        log.info(f"{_KEY}: {scale} applies to {size:,} parameters in {len(names)} tensor(s), from {names[0]}{tied}.")
    return factors
