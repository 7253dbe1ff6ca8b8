"""How long a checkpoint stalls training, in the background and not, for SmolLM2-135M with its AdamW state.

torchrun --nproc_per_node=2 benchmarks/saving.py
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from isotrain.checkpoint.format import saved_tensors
from isotrain.checkpoint.saver import Saver
from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample, collate
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.model import build_model
from isotrain.modeling.probe import choose_path
from isotrain.modeling.weights import load_weights
from isotrain.parallel.mesh import build_mesh
from isotrain.parallel.numerics import set_up_process
from isotrain.parallel.sharding import shard
from isotrain.parallel.world import start_world
from isotrain.training.objectives import language_model
from isotrain.training.optimizer import Optimizer

if __name__ == "__main__":
    with start_world() as world, tempfile.TemporaryDirectory(dir=".") as scratch:
        config = load_config(Config, ["model.model_path=HuggingFaceTB/SmolLM2-135M", "data.train_path=unused"])
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)
        model = build_model(config, load_hf_config(config.model), mesh, 0)
        shard(model, model.blocks, mesh, config.train)
        load_weights(model, config, world)
        choose_path(model, mesh, config.data.max_seq_len)
        optimizer, folder = Optimizer(model, mesh, config.train.optimizer), Path(world.gather(scratch)[0])
        batch = collate([[Sample(np.arange(64), np.arange(64))]])
        savers = {
            name: Saver(folder, dataclasses.replace(config.train.checkpoint, save_async=value, keep_last=1), world)
            for name, value in (("blocking", False), ("background", True))
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in ("none", *savers)}
        for step, name in enumerate(list(times) * 4):
            began = time.perf_counter()
            if name in savers:
                savers[name].save(step, saved_tensors(model.lm, optimizer.state), {})
            stall = world.max(time.perf_counter() - began)
            language_model(model, batch).loss.backward()
            optimizer.clip_and_step(1e-5, norm=1.0, weight=len(batch.targets))
            times[name].append((stall, world.max(time.perf_counter() - began)))
            savers["background"].wait()
        for name, results in times.items() if world.is_main else ():
            stall, total = map(statistics.median, zip(*results[1:], strict=True))
            print(
                f"{name}: stalls {stall:.2f} s ({results[0][0]:.2f} s the first time); with the next step {total:.2f} s"
            )
