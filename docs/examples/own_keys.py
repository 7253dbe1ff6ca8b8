"""Config keys of your own, for an objective in which long answers count for less than their tokens would.

torchrun --nproc_per_node=2 docs/examples/own_keys.py configs/text/demo.yaml --length.power 0.5
"""

import sys
from dataclasses import dataclass, field
from functools import partial

import torch

from isotrain.configs import Config, key, load_config
from isotrain.data import Batch, TextEncoder
from isotrain.modeling import Model
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import Metric, Result, fit, set_up, sum_by_sequence


@dataclass
class LengthOptions:
    power: float = key(1.0, "A sequence's loss is divided by its length to this power.", least=0, most=1)


@dataclass
class LengthConfig(Config):
    length: LengthOptions = field(default_factory=LengthOptions)


def objective(options: LengthOptions, model: Model, batch: Batch) -> Result:
    logprobs = model.logprobs(batch)  # [targets]
    lengths = sum_by_sequence(torch.ones_like(logprobs), batch)  # [sequences]
    losses = -sum_by_sequence(logprobs, batch) / lengths.clamp(min=1) ** options.power
    metrics = {"cross_entropy": Metric.mean(-logprobs), "longest_answer": Metric.max(lengths)}
    # The loss is a sum over sequences, so the step divides it by their number on all ranks.
    return Result(losses.sum(), weight=len(losses), metrics=metrics)


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(LengthConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, partial(objective, config.length))


if __name__ == "__main__":
    main(sys.argv[1:])
