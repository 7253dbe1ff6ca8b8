"""Says which parameters mixed precision leaves alone."""

from torch import nn

_NEVER_CAST = "_never_cast"  # the attribute of a module that names such parameters of its own


def never_cast(module: nn.Module, name: str) -> None:
    """Makes a parameter compute in its own dtype. The mark is on its module, since sharding replaces parameters."""
    setattr(module, _NEVER_CAST, {name, *getattr(module, _NEVER_CAST, ())})


def uncast_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters that `never_cast` has marked."""
    parameters = set()
    for module in model.modules():
        for name in getattr(module, _NEVER_CAST, ()):
            parameters.add(getattr(module, name))
    return parameters
