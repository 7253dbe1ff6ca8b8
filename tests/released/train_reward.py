"""A reward model: a scalar head on the last token, trained on preference pairs.

torchrun --nproc_per_node=8 tasks/train_reward.py configs/reward/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.checkpoint.run import Run
from isotrain.checkpoint.weights import load_weights
from isotrain.configs.loader import load_config
from isotrain.configs.schema import RewardConfig
from isotrain.data.corpus import Corpus
from isotrain.data.pairs import RewardEncoder
from isotrain.modeling.architecture import load_architecture
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.model import build_model
from isotrain.modeling.probe import choose_path
from isotrain.parallel.mesh import build_mesh
from isotrain.parallel.numerics import set_up_process
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import start_world
from isotrain.training.loop import train
from isotrain.training.optimizer import Optimizer
from isotrain.training.preference import bradley_terry


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(RewardConfig, argv)
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)

        run = Run(config, world)
        architecture = load_architecture(config.model)
        corpus = Corpus(config, RewardEncoder)
        architecture.num_labels = 1
        architecture.get_text_config().pad_token_id = corpus.codec.choose_padding()
        run.check(corpus)

        # The model is on the meta device until its weights load, straight into the shards.
        tokens = len(corpus.tokenizer)
        model = build_model(config, architecture, mesh, tokens, scores=True, new_tokens=corpus.adds_tokens)
        shard(model, model.blocks, mesh, config.train)
        load_weights(model, config, world, resumes=run.checkpoint is not None)
        optimizer = Optimizer(model, mesh, config.train.optimizer)
        run.restore(model.lm, optimizer.state)
        choose_path(model, mesh, config.data.max_seq_len)
        transform_blocks(model, config.train)  # recomputation and compilation

        run.begin(model.lm, architecture, corpus)
        model.eval()  # no dropout
        if train(run, model, optimizer, corpus, partial(bradley_terry, config.reward), mesh):
            run.finish(model.lm)


if __name__ == "__main__":
    main(sys.argv[1:])
