"""What a run does with the config of a user's own script."""

from dataclasses import dataclass

from isotrain.configs import Config, key, load_config
from isotrain.data import TextEncoder
from isotrain.parallel import build_mesh, shard, start_world
from isotrain.training import fit, language_model, set_up
from support import flags
from support.ranks import run_pooled


@dataclass
class MyConfig(Config):
    smoothing: float = 0.1
    every: int = key(10, "Steps between reports.", "free")


def main(argv):
    with start_world() as world:
        config = load_config(MyConfig, argv)
        mesh = build_mesh(config.train.accelerator, world)
        job = set_up(config, mesh, TextEncoder)
        shard(job.model, job.model.blocks, mesh, config.train, job.model.outer_layers)
        fit(job, language_model)


def test_a_plain_field_needs_a_load_path_to_change(settings, tmp_path):
    settings = settings | {"train.checkpoint.output_dir": tmp_path, "train.checkpoint.save_steps": 1}

    def run(steps, *overrides):
        return run_pooled(1, (__file__, "main"), [*flags(settings | {"train.max_steps": steps}), *overrides])

    assert run(1).status == run(2, "every=5").status == 0
    run(3, "smoothing=0.2").assert_refused("smoothing: 0.1 -> 0.2", "load_path")
    assert run(3, "smoothing=0.2", f"train.checkpoint.load_path={tmp_path}/checkpoints/global_step_2").status == 0
