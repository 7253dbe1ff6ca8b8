"""GRPO and RLOO, with tools, an environment or a teacher: sample, score, then take the step that every task takes.

torchrun --nproc_per_node=8 tasks/train_rl.py configs/rl/qwen3_gsm8k.yaml
"""

import sys
from functools import partial

from isotrain.checkpoint import stop_ids_of
from isotrain.configs import RLConfig, load_config
from isotrain.modeling import vocab_size
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import fit, set_up
from isotrain.training.rl import (
    Rewards,
    RolloutCollector,
    Sampler,
    Tools,
    Turns,
    VLLMEngine,
    policy_gradient,
    prompt_encoder,
)


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(RLConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        tools = Tools(config.rl)
        job = set_up(config, mesh, prompt_encoder(config.rl, tools), frozen_model_key="rl.teacher_path")

        # What ends a turn, what answers a tool call, and what scores a completion.
        stop_ids = stop_ids_of(config.model, job.hf_config, job.corpus.stop_ids)
        turns = Turns(job.corpus.text_tokenizer, stop_ids, tools, config.rl.max_tool_turns)
        rewards = Rewards(config, job.corpus.columns(), world.device)

        reference = teacher = None
        if config.rl.beta:
            reference = job.load_reference(starting_policy=True)
        if config.rl.teacher_path:
            teacher = job.load_teacher(tokens=vocab_size(job.model.lm.config))  # the policy may sample any of its rows
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)

        # The collector wraps the data loader: it takes each step's prompts, and gives micro-batches of completions.
        prompts = job.data_loader(collates=False)
        engine = VLLMEngine if config.rl.engine == "vllm" else Sampler
        sampler = engine(config, job.hf_config, job.model, mesh, stop_ids)
        collector = RolloutCollector(prompts, config, job.run.state, sampler, turns, rewards, reference)

        # With dropout, the update would see another policy than the one that sampled.
        fit(job, partial(policy_gradient, config.rl, reference, teacher=teacher), collector, dropout=False)


if __name__ == "__main__":
    main(sys.argv[1:])
