"""Metrics: what one is, and the accumulator that adds them up over micro-batches and ranks."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from isotrain.common.errors import UserError
from isotrain.modeling.model import Model
from isotrain.parallel.collectives import Reducer
from isotrain.parallel.world import World

T = TypeVar("T")
Number = float | Tensor
Update = dict[str, Any]  # the metrics of one optimizer update, over all ranks
Reduction = Literal["mean", "sum", "max", "min"]

WEIGHT = "_weight"  # the sum that a mean with no count of its own is divided by
CROSS_ENTROPY = "_cross_entropy"  # a loss that equals it has a known scale, and so a tighter limit for divergence
SIGNAL = "_signal"  # from a source that samples its own data: 0 if nothing in the step can teach the model


@dataclass(frozen=True)
class Metric:
    """One micro-batch's or one rank's part of a logged number, and the rule that combines the parts.

    For a mean, `value` is a sum, and `count` is how many things it sums. Without a count, the mean is over the weight
    of the whole step. The class methods make a metric from a tensor with one value for each thing, which may be empty.
    """

    value: Number
    count: Number | None = None
    reduction: Reduction = "mean"

    @classmethod
    def mean(cls, values: Tensor, where: Tensor | None = None) -> Self:
        """The mean of the values, or of those that a boolean mask picks."""
        if where is None:
            return cls(values.sum(dtype=torch.float32), values.numel())
        return cls(torch.where(where, values, 0).sum(dtype=torch.float32), where.expand_as(values).sum())

    @classmethod
    def sum(cls, values: Number) -> Self:
        return cls(values.sum() if isinstance(values, Tensor) else values, reduction="sum")

    @classmethod
    def max(cls, values: Number) -> Self:
        if isinstance(values, Tensor):
            values = values.max() if values.numel() else -math.inf
        return cls(values, reduction="max")

    @classmethod
    def min(cls, values: Number) -> Self:
        if isinstance(values, Tensor):
            values = values.min() if values.numel() else math.inf
        return cls(values, reduction="min")


class Metrics:
    """Accumulates metrics by name. Tensors stay on their device, so the host never waits for a micro-batch."""

    def __init__(self, world: World) -> None:
        self.reducer = Reducer(world)
        # The keys are a metric's name, and which part of it this is.
        self.sums: dict[tuple[str, str], Number] = {}
        self.maxima: dict[tuple[str, str], Number] = {}

    def add(self, *parts: Mapping[str, Metric]) -> None:
        for name, metric in itertools.chain.from_iterable(part.items() for part in parts):
            value = _detached(metric.value)
            if metric.reduction == "max":
                self._keep_larger((name, "max"), value)
            elif metric.reduction == "min":
                self._keep_larger((name, "min"), -value)
            elif metric.reduction == "sum":
                self._add_to((name, "sum"), value)
            elif metric.count is None:
                self._add_to((name, "mean over the weight"), value)
            else:
                self._add_to((name, "mean"), value)
                self._add_to((name, "count"), _detached(metric.count))

    def clear(self) -> None:
        self.sums, self.maxima = {}, {}

    def reduce(self) -> dict[str, Any]:
        """Returns the metrics over all ranks, and starts afresh. Every rank must call this, with whatever it has."""
        totals = self._exchange()
        self.clear()
        weight = totals.get((WEIGHT, "sum")) or 1.0
        values = {}
        for (name, part), total in totals.items():
            if part == "count":
                continue
            if name in values:
                raise UserError(f"The metric {name} is reduced in two different ways. Give each its own name.")
            if part == "mean over the weight":
                values[name] = total / weight
            elif part == "mean":
                count = totals[name, "count"]
                values[name] = total / count if count else math.nan
            elif part == "min":
                values[name] = -total
            else:
                values[name] = total
        return values

    def _exchange(self) -> dict[tuple[str, str], Any]:
        return self.reducer.reduce(self.sums, self.maxima)

    def _add_to(self, key: tuple[str, str], value: Number) -> None:
        self.sums[key] = self.sums[key] + value if key in self.sums else value

    def _keep_larger(self, key: tuple[str, str], value: Number) -> None:
        before = self.maxima.get(key, -math.inf)
        if isinstance(value, Tensor):
            self.maxima[key] = value.clamp(min=before)
        elif isinstance(before, Tensor):
            self.maxima[key] = before.clamp(min=value)
        else:
            self.maxima[key] = max(value, before)


def metrics_for(model: Model) -> Metrics:
    if model.is_bitwise:
        from isotrain.training.options.bitwise import ExactMetrics

        return ExactMetrics(model.world)
    return Metrics(model.world)


def without_internal(values: Mapping[str, T]) -> dict[str, T]:
    """Leaves out the names that start with an underscore, which share a collective with the rest."""
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _detached(value: Number) -> Number:
    if not isinstance(value, Tensor):
        return float(value)
    value = value.detach().double()
    return value.reshape(()) if value.numel() == 1 else value
