"""What an objective is: a function from the model and a micro-batch to sums, which the step divides once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isotrain.configs.errors import UserError
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.world import upload
from isotrain.training.metrics import WEIGHT, Metric


@dataclass
class Result:
    """What an objective gives for one micro-batch.

    `loss` is a sum over `weight` things, such as targets or pairs. The step divides the loss and its gradient by the
    weight of the whole global batch, which is why the result doesn't depend on how that batch was divided up. A plain
    number among the `metrics` is such a sum too, and a `Metric` says for itself how it reduces.
    """

    loss: Tensor
    weight: float
    metrics: Mapping[str, Tensor | float | Metric] = field(default_factory=dict)

    def to_metrics(self, batch: Batch, mesh: Mesh) -> dict[str, Metric]:
        """Returns this rank's part of each metric. The ranks of a sequence group have equal results, so one counts."""
        self._check()
        if not mesh.is_first_in_sequence_group:
            return {}
        metrics = {WEIGHT: Metric.sum(0.0 if batch.is_dummy else self.weight)}
        for name, value in {"loss": self.loss, **self.metrics}.items():
            if isinstance(value, Metric):
                metrics[name] = value
            elif batch.is_dummy:  # where a mean over no targets would be NaN
                metrics[name] = Metric(0.0)
            else:
                metrics[name] = Metric(value)
        return metrics

    def _check(self) -> None:
        for name, metric in {"loss": self.loss, "weight": self.weight, **self.metrics}.items():
            value = metric.value if isinstance(metric, Metric) else metric
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UserError(f"The objective's {name} has shape {list(value.shape)}. Sum it to one number.")
        if torch.is_grad_enabled() and not getattr(self.loss, "requires_grad", False):
            raise UserError(
                "The objective's loss has no gradient. Compute it from the model on every batch, even on a dummy batch "
                "with no targets, since the other ranks wait for this one in every layer."
            )


Objective = Callable[[Model, Batch], Result]


def sum_by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """Sums one value for each target, [N], into one for each sequence, [sequences]."""
    sums = torch.zeros(len(batch.ends), dtype=values.dtype, device=values.device)
    return sums.index_add(0, upload(batch.sequences, values.device), values)
