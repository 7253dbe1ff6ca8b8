"""Reads an operation's arguments by its schema."""

from torch import Tensor


def tensors_in(value):
    """The tensors in a value, which may be one, or nested lists of them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


class Call:
    """One call of an operation."""

    def __init__(self, operation, args, kwargs):
        self.operation, self.args, self.kwargs = operation, args, kwargs
        self.schema = operation._schema
        self.name = self.schema.name.partition("::")[2]
        names = [argument.name for argument in self.schema.arguments]
        self.named = dict(zip(names, args, strict=False)) | kwargs  # without those left at their defaults
        self.tensors = tensors_in(list(self.named.values()))

    def inputs(self):
        """All its tensors but the `out` arguments."""
        return tensors_in([self.named.get(x.name) for x in self.schema.arguments if not x.is_out])

    def mutated(self):
        """The tensors that it writes to."""
        return tensors_in([self.named.get(x.name) for x in self.schema.arguments if x.is_write])

    def has_number_for_tensor(self):
        """torch wraps the 7 of `x % 7` in a tensor, and unwraps it again on the way to Python."""
        values = [self.named.get(x.name) for x in self.schema.arguments if str(x.type) == "Tensor"]
        return any(isinstance(value, int | float) for value in values)
