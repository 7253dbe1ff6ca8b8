"""A reward model: a scalar head on the last token, trained on preference pairs.

torchrun --nproc_per_node=8 tasks/train_reward.py configs/reward/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.configs import RewardConfig, load_config
from isotrain.data import RewardEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import bradley_terry, fit, set_up


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(RewardConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, RewardEncoder, scores=True)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, partial(bradley_terry, config.reward), dropout=False)


if __name__ == "__main__":
    main(sys.argv[1:])
