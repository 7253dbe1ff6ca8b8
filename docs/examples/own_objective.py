"""An objective of your own: focal loss, which spends less on tokens that the model already gets right.

torchrun --nproc_per_node=2 docs/examples/own_objective.py configs/text/demo.yaml
"""

import sys

import torch.nn.functional as F
from torch import Tensor

from isotrain.configs import Config, load_config
from isotrain.data import Batch, TextEncoder
from isotrain.modeling import Model
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import Result, fit, set_up, token_loss


def focal(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Gets logits [n, V] and targets [n]. Each value that it returns has one entry for each target."""
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    probability = (-cross_entropy).exp()
    return {
        "loss": (1 - probability) ** 2 * cross_entropy,
        "cross_entropy": cross_entropy,  # the others are logged, as means over the step's targets
        "token_accuracy": logits.argmax(-1) == targets,
    }


def objective(model: Model, batch: Batch) -> Result:
    return token_loss(model, batch, focal)


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(Config, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, objective)


if __name__ == "__main__":
    main(sys.argv[1:])
