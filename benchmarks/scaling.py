"""Time and tensor memory of a forward and backward pass as the packed tokens grow, at Qwen3's vocabulary.

python benchmarks/scaling.py
"""

import time

import numpy as np
import torch

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample, collate
from isotrain.modeling.edges.build import build_model
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.probe import choose_path
from isotrain.modeling.edges.weights import load_weights
from isotrain.parallel.edges.process import set_up_process, start_world
from isotrain.parallel.mesh import build_mesh
from isotrain.tasks.tools.plan import Meter

SHAPE = {"vocab_size": 151_936, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32}

if __name__ == "__main__":
    with start_world() as world:
        shape = [f"model.model_config.{name}={value}" for name, value in SHAPE.items()]
        config = load_config(Config, ["configs/text/demo.yaml", "train.precision=fp32", *shape])
        set_up_process(config.train, world.device)
        mesh = build_mesh(config.train.accelerator, world)
        model = build_model(config, load_hf_config(config.model), mesh, 0)
        load_weights(model, config, world)
        choose_path(model, mesh, 512)
        document = Sample(np.arange(512), np.arange(512))
        model.cross_entropy_sums(collate([[document] * 2]))[0]["loss"].backward()
        print("| Tokens | Seconds | Activations, MiB | Head at its peak, MiB |\n| --- | --- | --- | --- |")
        for tokens in (1024, 2048, 5120, 10240):
            batch = collate([[document] * (tokens // 512)])
            began = time.perf_counter()
            with Meter(model.parameters()) as meter:
                before = meter.held
                hidden = model.states(batch)[0][batch.predicted_from]
                activations = meter.peak = meter.held
                loss = model.head().cross_entropy_sums(hidden, batch.targets.to(world.device))["loss"]
                head = meter.peak - activations
            loss.backward()
            torch.ones(1, device=world.device).item()  # waits for the device
            seconds = time.perf_counter() - began
            print(
                f"| {tokens} | {seconds:.1f} | {(activations - before) / 2**20:.0f} | {head / 2**20:.0f} |", flush=True
            )
