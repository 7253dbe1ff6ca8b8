"""Distillation: a student learns a teacher's whole distribution over each target token.

torchrun --nproc_per_node=8 tasks/train_distill.py configs/distill/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.configs import DistillConfig, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import distill, fit, set_up


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(DistillConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder, frozen_model_key="distill.teacher_path")

        teacher = job.load_teacher()  # frozen, and sharded over the same ranks
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, partial(distill, config.distill, teacher))


if __name__ == "__main__":
    main(sys.argv[1:])
