"""One optimizer step, and evaluation: sums over micro-batches and ranks, divided once by the total weight."""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.configs.schema import TrainConfig
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import begin_micro_batch, global_norm, reshard
from isotrain.training.feed import Feed
from isotrain.training.metrics import Means
from isotrain.training.objectives import Objective, Result
from isotrain.training.optimizer import Optimizer


class Sums:
    """Results added up on the device, so that the host never waits for a micro-batch."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.values: dict[str, Tensor] = {}
        self.expert_load: Tensor | None = None
        self.others = Means()  # already over all ranks

    def add(self, result: Result) -> None:
        self.weight += result.weight
        for name, value in ({"loss": result.loss} | result.metrics).items():
            self.values[name] = value.detach().double() + self.values.get(name, 0.0)
        if result.expert_load is not None:
            self.expert_load = result.expert_load + (0.0 if self.expert_load is None else self.expert_load)

    def means(self, mesh: Mesh) -> tuple[dict[str, float], float]:
        """The metrics over all ranks, and the total weight."""
        mine = {"weight": self.weight} | {name: value.item() for name, value in self.values.items()}
        totals = mesh.world.sum(
            {name: float(value) if mesh.is_first_in_sequence_group else 0.0 for name, value in mine.items()}
        )
        weight = totals.pop("weight")
        means = {name: total / (weight or 1.0) for name, total in totals.items()}
        if (load := self.expert_load) is not None:
            dist.all_reduce(load)
            load = load / load.mean(-1, keepdim=True)  # 1 is an even share
            means |= {"expert_load_max": load.amax(-1).mean().item(), "expert_load_min": load.amin(-1).mean().item()}
        return means | self.others.values(), weight


def accumulate(model: Model, objective: Objective, batches: list[Batch], config: TrainConfig) -> Sums:
    sums = Sums()
    for number, batch in enumerate(batches, 1):
        begin_micro_batch(model, config.accelerator.fsdp_config, is_last=number == len(batches))
        result = objective(model, batch)
        result.loss.backward()
        sums.add(result)
    return sums


def train_step(
    model: Model,
    optimizer: Optimizer,
    objective: Objective,
    batches: list[Batch],
    lr: float,
    mesh: Mesh,
    config: TrainConfig,
    while_waiting: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """A gradient that isn't finite never reaches the weights: every rank sees the same norm, and skips."""
    sums = accumulate(model, objective, batches, config)
    while_waiting()  # every kernel is queued, and the host has nothing to do until the device catches up
    metrics, weight = sums.means(mesh)
    norm = global_norm(optimizer.gradients(), mesh) / (weight or 1.0)
    if math.isfinite(norm):
        limit = config.optimizer.max_grad_norm or math.inf
        optimizer.step(lr, scale=min(1.0, limit / (norm + 1e-6)) / (weight or 1.0))
    optimizer.zero_grad()
    return metrics | {"grad_norm": norm}


@torch.no_grad()
def evaluate(model: Model, objective: Objective, feed: Feed) -> dict[str, float]:
    """Every row of every evaluation set, once."""
    was_training, sets = model.training, feed.corpus.eval_sets
    model.eval()
    overall = Sums()
    metrics: dict[str, float] = {}
    for name, manifest in sets.items():
        sums = Sums()
        for number, rows in enumerate(feed.one_pass(manifest)):
            fed = feed.complete(rows, number)
            results = [dataclasses.replace(objective(model, batch), expert_load=None) for batch in fed.batches]
            for total in (sums, overall):
                total.others += fed.means
                for result in results:
                    total.add(result)
        means, _ = sums.means(feed.mesh)
        metrics |= {f"eval_{metric}/{name}": value for metric, value in means.items() if len(sets) > 1}
    reshard(model)
    model.train(was_training)
    return {f"eval_{metric}": value for metric, value in overall.means(feed.mesh)[0].items()} | metrics
