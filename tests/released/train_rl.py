"""GRPO and RLOO, with or without tools: sample, score, then take the step that every task takes.

torchrun --nproc_per_node=8 tasks/train_rl.py configs/rl/qwen3_gsm8k.yaml
"""

import sys
from functools import partial

from isotrain.checkpoint.export import stop_ids_of
from isotrain.checkpoint.run import Run
from isotrain.checkpoint.weights import load_weights
from isotrain.configs.loader import load_config
from isotrain.configs.schema import RLConfig
from isotrain.data.corpus import Corpus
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
from isotrain.training.reference import Reference
from isotrain.training.rl.explorer import Explorer, prompt_encoder
from isotrain.training.rl.objectives import policy_gradient
from isotrain.training.rl.rewards import Rewards
from isotrain.training.rl.sampler import Sampler
from isotrain.training.rl.tools import Tools, Turns


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(RLConfig, argv)
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)

        run = Run(config, world)
        architecture = load_architecture(config.model)
        tools = Tools(config.rl)
        corpus = Corpus(config, prompt_encoder(config.rl, tools))
        stop_ids = stop_ids_of(config.model, architecture, corpus.stop_ids)
        turns = Turns(corpus.codec, stop_ids, tools, config.rl.max_tool_turns)
        run.check(corpus)
        rewards = Rewards(config, corpus.columns(), world.device)

        # The model is on the meta device until its weights load, straight into the shards.
        model = build_model(config, architecture, mesh, len(corpus.tokenizer), new_tokens=corpus.adds_tokens)
        reference = Reference(config, None, model, mesh, len(corpus.tokenizer)) if config.rl.beta else None
        shard(model, model.blocks, mesh, config.train)
        load_weights(model, config, world, resumes=run.checkpoint is not None)
        optimizer = Optimizer(model, mesh, config.train.optimizer)
        run.restore(model.lm, optimizer.state)
        choose_path(model, mesh, config.data.max_seq_len)
        transform_blocks(model, config.train)  # recomputation and compilation

        sampler = Sampler(config, architecture, model, mesh, stop_ids)
        explorer = Explorer(config, run.state, sampler, turns, rewards, reference)
        run.begin(model.lm, architecture, corpus)
        model.eval()  # no dropout, or the update would see another policy than the one that sampled
        if train(run, model, optimizer, corpus, partial(policy_gradient, config.rl, reference), mesh, explorer):
            run.finish(model.lm)


if __name__ == "__main__":
    main(sys.argv[1:])
