"""Metrics are reduced by name, whatever each rank has and in whatever order."""

import math

import pytest
import torch

from isotrain.configs import UserError
from isotrain.parallel import World, start_world
from isotrain.parallel.collectives import ObjectGatherer
from isotrain.training.metrics import WEIGHT, Metric, Metrics
from support.ranks import run_pooled

ALONE = World(0, 1, torch.device("cpu"))


def reduce_on_three_ranks():
    with start_world() as world:
        rank, metrics = world.rank, Metrics(world)
        for step in (1, 2):  # the first also exchanges the names
            mine = {
                WEIGHT: Metric.sum(rank + 1),
                "loss": Metric(torch.tensor(12.0 * step)),
                "mean": Metric.mean(torch.full((rank,), float(rank))),  # the first rank has no values
                "max": Metric.max(torch.tensor([-5.0 - rank, -9.0])),
                "min": Metric.min(2.0 + rank),
                f"only_{rank}": Metric.sum(rank + 0.5),
            }
            if rank == 1:
                mine = dict(reversed(mine.items()))
                del mine["min"]
            if rank == 2 and step == 2:
                mine["late"] = Metric.max(-7)
            metrics.add(mine)
            expected = {WEIGHT: 6, "loss": 6 * step, "mean": 5 / 3, "max": -5, "min": 2}
            expected |= {"only_0": 0.5, "only_1": 1.5, "only_2": 2.5} | ({"late": -7} if step == 2 else {})
            assert metrics.reduce() == pytest.approx(expected)

        # A name that no rank has this time is left out, and large whole numbers are exact.
        metrics.add({"only_0": Metric.sum(2**50 + rank)})
        assert metrics.reduce() == {"only_0": 3 * 2**50 + 3}

        gatherer = ObjectGatherer(torch.distributed.group.WORLD)
        for size in (0, 1000, 3, 1001, 50_000):
            assert gatherer.gather("x" * size * rank) == ["", "x" * size, "xx" * size]


def test_ranks_with_other_names_in_other_orders():
    outcome = run_pooled(3, (__file__, "reduce_on_three_ranks"))
    assert outcome.status == 0, outcome.output


def test_micro_batches_add_up_and_empty_ones_change_nothing():
    metrics = Metrics(ALONE)
    for values in (torch.tensor([1.0, 5.0]), torch.zeros(0), torch.tensor([3.0]), torch.zeros(0)):
        metrics.add({name: getattr(Metric, name)(values) for name in ("mean", "sum", "max", "min")})
        metrics.add({"large": Metric.mean(values, where=values > 2), "none": Metric.mean(values, where=values > 9)})
    values = metrics.reduce()
    assert math.isnan(values.pop("none"))
    assert values == {"mean": 3, "sum": 9, "max": 5, "min": 1, "large": 4}
    assert metrics.reduce() == {}


def test_one_name_cannot_reduce_in_two_ways():
    metrics = Metrics(ALONE)
    metrics.add({"size": Metric.sum(1)})
    metrics.add({"size": Metric.max(1)})
    with pytest.raises(UserError, match="size is reduced in two different ways"):
        metrics.reduce()
