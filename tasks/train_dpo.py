"""Direct preference optimisation and its variants.

torchrun --nproc_per_node=8 tasks/train_dpo.py configs/dpo/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.configs import DPOConfig, load_config
from isotrain.data import PairEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import dpo, fit, set_up


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(DPOConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, PairEncoder, frozen_model_key="dpo.ref_model_path")

        reference = None
        if config.dpo.loss_type != "simpo":
            reference = job.load_reference()
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)

        # With dropout, the policy would differ from a reference that has the same weights.
        fit(job, partial(dpo, config.dpo, reference), dropout=False)


if __name__ == "__main__":
    main(sys.argv[1:])
