"""Evaluation: the objective's metrics over every row of every evaluation set."""

import torch

from isotrain.modeling.model import Model
from isotrain.parallel.sharding import reshard
from isotrain.training.loader import StepSource
from isotrain.training.metrics import Metrics, without_internal
from isotrain.training.objectives import Objective


@torch.no_grad()
def evaluate(model: Model, objective: Objective, source: StepSource) -> dict[str, float]:
    """Returns each metric as `eval_NAME` over all sets and, if there are several, as `eval_NAME/SET` too."""
    was_training = model.training
    model.eval()
    overall = Metrics(model.mesh.world)
    by_set = {name: Metrics(model.mesh.world) for name in source.eval_sets}
    for name, of_set in by_set.items():
        for step in source.eval_steps(name):
            parts = [objective(model, batch).to_metrics(batch, model.mesh) for batch in step.updates[0]]
            for part in [*parts, step.metrics]:
                overall.add(part)
                of_set.add(part)
    reshard(model)
    model.train(was_training)

    line = {f"eval_{metric}": value for metric, value in without_internal(overall.reduce()).items()}
    if len(by_set) > 1:
        for name, of_set in by_set.items():
            line |= {f"eval_{metric}/{name}": value for metric, value in without_internal(of_set.reduce()).items()}
    return line
