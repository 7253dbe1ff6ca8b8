"""A loop of one's own. It skips a step whose gradient's norm spikes, and logs the norm of each block.

torchrun --nproc_per_node=2 docs/examples/own_loop.py configs/text/demo.yaml
"""

import statistics
import sys
from collections import deque

from isotrain.configs import Config, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import forward_backward, language_model, set_up, start

SPIKE = 3.0  # times the median norm of the last steps


def main(argv: list[str]) -> None:
    with start_world() as world:
        config = load_config(Config, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)

        recent: deque[float] = deque(maxlen=20)  # no checkpoint holds these, so a resumed run collects them anew
        with start(job, language_model) as training:
            for step in training.steps():
                (micro_batches,) = step.data.updates  # only RL makes several updates a step
                update = forward_backward(job.model, training.optimizer, training.objective, step, micro_batches)

                # Every number that is added to the update is logged.
                for number, norm in enumerate(training.gradient_norms(job.model.blocks, update)):
                    update[f"grad_norm/block_{number}"] = norm

                # All ranks see the same norm, so they all decide alike.
                update["spike"] = len(recent) >= 5 and update["grad_norm"] > SPIKE * statistics.median(recent)
                recent.append(update["grad_norm"])
                if update["spike"]:
                    training.optimizer.zero_grad()
                else:
                    training.optimizer.clip_and_step(step.lr, update)

                training.end_step(step, [update])


if __name__ == "__main__":
    main(sys.argv[1:])
