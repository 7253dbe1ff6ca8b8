"""Direct preference optimisation and its variants.

torchrun --nproc_per_node=8 tasks/train_dpo.py configs/dpo/qwen3.yaml
"""

import sys
from functools import partial

from isotrain.checkpoint.run import Run
from isotrain.checkpoint.weights import load_weights
from isotrain.configs.loader import load_config
from isotrain.configs.schema import DPOConfig
from isotrain.data.corpus import Corpus
from isotrain.data.pairs import PairEncoder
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
from isotrain.training.preference import dpo
from isotrain.training.reference import Reference, reference_source


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(DPOConfig, argv)
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)

        run = Run(config, world)
        architecture = load_architecture(config.model)
        corpus = Corpus(config, PairEncoder)
        source = reference_source(config.model, config.dpo.ref_model_path, corpus)
        run.check(corpus, source)

        # The model is on the meta device until its weights load, straight into the shards.
        model = build_model(config, architecture, mesh, len(corpus.tokenizer), new_tokens=corpus.adds_tokens)
        reference = (
            None if config.dpo.loss_type == "simpo" else Reference(config, source, model, mesh, len(corpus.tokenizer))
        )
        shard(model, model.blocks, mesh, config.train)
        load_weights(model, config, world, resumes=run.checkpoint is not None)
        optimizer = Optimizer(model, mesh, config.train.optimizer)
        run.restore(model.lm, optimizer.state)
        choose_path(model, mesh, config.data.max_seq_len)
        transform_blocks(model, config.train)  # recomputation and compilation

        run.begin(model.lm, architecture, corpus)
        model.eval()  # no dropout, or the policy would differ from a reference with the same weights
        if train(run, model, optimizer, corpus, partial(dpo, config.dpo, reference), mesh):
            run.finish(model.lm)


if __name__ == "__main__":
    main(sys.argv[1:])
