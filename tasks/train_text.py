"""Pretraining and supervised fine-tuning.

torchrun --nproc_per_node=8 tasks/train_text.py configs/text/qwen3.yaml --train.max_steps 20
"""

import sys

from isotrain.configs import Config, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import language_model, set_up, start, train_step


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(Config, argv)
        mesh = build_mesh(config.train.accelerator, world)

        # Whatever is wrong with the run's folder, the data or the model's config shows here, before weights load.
        # The encoder turns each row into ids and labels. It becomes `job.corpus.encoder`, for the loader in `start`.
        job = set_up(config, mesh, TextEncoder)

        # The model has no memory yet. On several ranks, FSDP2 shards each block, the embedding and the head.
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)

        # The weights or a checkpoint load straight into the shards. The export comes when the `with` ends.
        with start(job, language_model) as training:
            for step in training.steps():
                updates = train_step(job.model, training.optimizer, training.objective, step)
                training.end_step(step, updates)  # saves, evaluates and logs


if __name__ == "__main__":
    main(sys.argv[1:])
