"""A reward model: a scalar head on the last token, trained on preference pairs.

torchrun --nproc_per_node=8 tasks/train_reward.py configs/reward/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.checkpoint.run import Run
from isotrain.configs.loader import load_config
from isotrain.configs.schema import RewardConfig
from isotrain.data.corpus import Corpus
from isotrain.data.rows.pairs import RewardEncoder
from isotrain.modeling.blocks import transform_blocks
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.model import build_model
from isotrain.modeling.probe import choose_path
from isotrain.modeling.weights import load_weights
from isotrain.parallel.mesh import build_mesh
from isotrain.parallel.numerics import set_up_process
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import start_world
from isotrain.training.loop import train
from isotrain.training.objectives.preference import bradley_terry
from isotrain.training.optimizer import Optimizer


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(RewardConfig, argv)
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)

        run = Run(config, world)
        hf_config = load_hf_config(config.model)
        corpus = Corpus(config, RewardEncoder)
        hf_config.num_labels = 1
        hf_config.get_text_config().pad_token_id = corpus.text_tokenizer.choose_padding()
        run.check(corpus)

        # The model is on the meta device until its weights load, straight into the shards.
        tokens = len(corpus.tokenizer)
        model = build_model(config, hf_config, mesh, tokens, scores=True, new_tokens=corpus.adds_tokens)
        shard(model, model.blocks, mesh, config.train, model.outer_layers)
        load_weights(model, config, world, resumes=run.checkpoint is not None)
        optimizer = Optimizer(model, mesh, config.train.optimizer)
        run.restore(model.lm, optimizer.state)
        choose_path(model, mesh, config.data.max_seq_len)
        transform_blocks(model, config.train)  # recomputation and compilation

        run.begin(model.lm, hf_config, corpus)
        model.eval()  # no dropout
        if train(run, model, optimizer, corpus, partial(bradley_terry, config.reward), mesh):
            run.finish(model.lm)


if __name__ == "__main__":
    main(sys.argv[1:])
