"""Pretraining and supervised fine-tuning.

torchrun --nproc_per_node=8 tasks/train_text.py configs/text/qwen3.yaml --train.max_steps 20
"""

import sys

from isotrain.checkpoint.run import Run
from isotrain.checkpoint.weights import load_weights
from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.corpus import Corpus
from isotrain.data.encoder import TextEncoder
from isotrain.modeling.architecture import load_architecture, vocab_size
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.model import build_model
from isotrain.modeling.probe import choose_path
from isotrain.parallel.mesh import build_mesh
from isotrain.parallel.numerics import set_up_process
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import start_world
from isotrain.training.loop import train
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(Config, argv)
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)

        # Whatever can be wrong with the folder or the data shows before any weights load.
        run = Run(config, world)
        architecture = load_architecture(config.model)
        corpus = Corpus(config, TextEncoder, vocab_size(architecture))
        run.check(corpus)

        # The model is on the meta device until its weights load, straight into the shards.
        model = build_model(config, architecture, mesh, len(corpus.tokenizer), new_tokens=corpus.adds_tokens)
        shard(model, model.blocks, mesh, config.train)
        load_weights(model, config, world, resumes=run.checkpoint is not None)
        optimizer = Optimizer(model, mesh, config.train.optimizer)
        run.restore(model.lm, optimizer.state)
        choose_path(model, mesh, config.data.max_seq_len)
        transform_blocks(model, config.train)  # recomputation and compilation

        run.begin(model.lm, architecture, corpus)
        if train(run, model.train(), optimizer, corpus, language_model, mesh):
            run.finish(model.lm)


if __name__ == "__main__":
    main(sys.argv[1:])
