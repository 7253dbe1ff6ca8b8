"""`loss/NAME`: the loss on each source of a mix, from the losses that an objective has left with its batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from isotrain.data.batch import Batch
from isotrain.modeling.head import EACH
from isotrain.modeling.model import Model
from isotrain.parallel.world import upload
from isotrain.training.metrics import Metric, Update

EACH_PAIR = "_each_pair"  # in `Batch.memo`, as `EACH` is for targets


def measure_losses(model: Model, batches: Sequence[Batch], count: int) -> Iterator[dict[str, Metric]]:
    """Yields each micro-batch's sum and number of losses by source. They come apart, as `train.bitwise` needs."""
    for batch in batches:
        losses = batch.memo.get(EACH_PAIR, batch.memo.get(EACH))
        if losses is None or batch.is_dummy:
            continue
        if EACH_PAIR in batch.memo:
            sources = np.array([sample.source for sample in batch.samples])
        else:
            of_tokens = np.concatenate([np.broadcast_to(sample.source, len(sample)) for sample in batch.samples])
            own_tokens = model.own_tokens.of(torch.arange(len(batch.input_ids)))
            sources = of_tokens[batch.predicted_from[torch.isin(batch.predicted_from, own_tokens)].numpy()]
        sums = torch.zeros(count, dtype=torch.float64, device=model.device)
        sums.index_add_(0, upload(torch.from_numpy(sources), model.device), losses.double())
        counts = torch.from_numpy(np.bincount(sources, minlength=count))
        yield {"_source_losses": Metric(sums, reduction="sum"), "_source_counts": Metric(counts, reduction="sum")}


def losses_by_source(update: Update, names: Sequence[str]) -> dict[str, float]:
    """Leaves out a source that the step has nothing of."""
    parts = zip(names, update.get("_source_losses", ()), update.get("_source_counts", ()), strict=False)
    return {f"loss/{name}": float(total / count) for name, total, count in parts if count}
