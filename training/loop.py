"""The parts of the training loop. `tasks/train_text.py` puts them together, and so does `fit` for the other tasks."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from torch import nn
from torch.profiler import record_function

from isotrain.common.seeds import derive_seed
from isotrain.data.batch import Batch
from isotrain.modeling.model import Model
from isotrain.parallel.edges.process import scheduled_garbage_collection, seed_everything
from isotrain.parallel.sharding import begin_micro_batch, reshard
from isotrain.training.edges.step_end import StepEnd
from isotrain.training.job import Job
from isotrain.training.loader import StepBatch, Steps, StepSource
from isotrain.training.metrics import Metrics, Update, metrics_for
from isotrain.training.objectives import Objective
from isotrain.training.optimizer import Optimizer, gradient_norm
from isotrain.training.schedule import is_over, next_learning_rate


@dataclass
class Step:
    """One step, as the loop gets it."""

    number: int  # from 1
    lr: float
    data: StepBatch
    metrics: Metrics  # adds up an update's metrics over micro-batches, and then over ranks
    end: StepEnd


def train_step(model: Model, optimizer: Optimizer, objective: Objective, step: Step) -> list[Update]:
    """Trains on a step's data, and returns the metrics of each update. Only RL makes more than one a step."""
    updates = []
    for micro_batches in step.data.updates:  # a list of them for each update
        update = forward_backward(model, optimizer, objective, step, micro_batches)
        optimizer.clip_and_step(step.lr, update)
        updates.append(update)
    return updates


def forward_backward(
    model: Model, optimizer: Optimizer, objective: Objective, step: Step, micro_batches: Sequence[Batch]
) -> Update:
    """Adds up the gradients of an update's micro-batches, and returns its metrics over all ranks."""
    optimizer.begin_update()
    step.metrics.clear()  # a pass that failed may have left some
    for number, batch in enumerate(micro_batches, 1):
        with record_function("micro-batch"):  # its name in a profile
            begin_micro_batch(model, is_last=number == len(micro_batches))
            result = objective(model, batch)
            step.metrics.add(result.to_metrics(batch, model.mesh))
            result.loss.backward()
    step.data.read_ahead()  # every kernel is queued, so the host is free until the device catches up

    # One collective carries the metrics, the gradient's norm, the speed, and whether any rank needs to stop.
    step.metrics.add(optimizer.measure(), *step.end.measure(step.data, micro_batches))
    update = step.metrics.reduce()

    # The gradients are still sums, over ranks too, since `shard` has FSDP add them up and not average them.
    # The optimizer divides them once, by the weight of the whole global batch: in SFT, its number of targets.
    update["grad_norm"] = gradient_norm(update["_squared_norm"], update)
    return update


@contextmanager
def start(
    job: Job, objective: Objective, source: StepSource | None = None, *, dropout: bool = True
) -> Iterator["Training"]:
    """Loads the weights or the checkpoint into the shards, and exports the model once the block has trained it.

    Steps come from a `DataLoader`, unless another `source` is given.
    """
    run = job.run
    with closing(run):
        source = source or job.data_loader()
        optimizer = job.load(dropout)
        run.begin(job.model, job.hf_config, job.corpus)  # nothing in the folder changes before this
        training = Training(job, optimizer, objective, source)
        with closing(training.remaining), training.end.launch():
            yield training
        if not training.end.is_stopping and not job.config.train.only_evaluates:
            reshard(job.model)  # the script may have run a forward pass of its own
            run.finish(job.model.lm)


def fit(job: Job, objective: Objective, source: StepSource | None = None, *, dropout: bool = True) -> None:
    """Is the loop of `tasks/train_text.py`, for a script that doesn't change it."""
    with start(job, objective, source, dropout=dropout) as training:
        for step in training.steps():
            updates = train_step(job.model, training.optimizer, training.objective, step)
            training.end_step(step, updates)


class Training:
    """A run whose weights are loaded. Every rank calls its methods."""

    def __init__(self, job: Job, optimizer: Optimizer, objective: Objective, source: StepSource) -> None:
        self.job, self.optimizer, self.objective, self.source = job, optimizer, objective, source
        if job.model.is_bitwise:
            from isotrain.parallel.options.bitwise import seed_each_micro_batch

            self.objective = seed_each_micro_batch(objective, job.config.train, lambda: job.run.state.step)
        self.end = StepEnd(job, optimizer, self.objective, source)
        self.remaining = self._steps()

    def steps(self) -> Iterator[Step]:
        """Yields the steps that are left, until a limit of the recipe, the end of the data or a request to stop."""
        return self.remaining

    def end_step(self, step: Step, updates: Sequence[Update]) -> None:
        """Counts the step, and saves, evaluates and logs as is due. Numbers that you add to an update are logged."""
        self.end.end_step(step.data, step.lr, updates)

    def gradient_norms(self, modules: Sequence[nn.Module], update: Update) -> list[float]:
        """Returns the part of an update's `grad_norm` that each module has. Call it before the optimizer's step."""
        reshard(self.job.model)
        metrics = metrics_for(self.job.model)
        for index, module in enumerate(modules):
            metrics.add({str(index): self.optimizer.squared_gradient_norm(module.parameters())})
        squares = metrics.reduce()
        return [gradient_norm(squares[str(index)], update) for index in range(len(modules))]

    def _steps(self) -> Generator[Step, None, None]:
        state, train, metrics = self.job.run.state, self.job.config.train, metrics_for(self.job.model)
        with closing(self._read_source()) as batches:
            data = next(batches, None)
            self.end.begin(data)  # prints the summary, and evaluates the baseline
            while data and not self.end.is_stopping:
                self.end.begin_step()
                yield Step(state.step + 1, next_learning_rate(state, train, data), data, metrics, self.end)
                self.end.check_step_has_ended()
                data = next(batches, None)

    def _read_source(self) -> Steps:
        config, run = self.job.config, self.job.run
        with closing(self.source.steps(run.state)) as batches, scheduled_garbage_collection() as collect_garbage:
            while not is_over(run.state, config) and not self.end.is_stopping:
                collect_garbage()
                # A seed for each step leaves no random state to save.
                seed_everything(derive_seed(config.train.seed, "step", run.state.step, run.world.rank))
                with self.end.saving_on_error():
                    data = next(batches, None)
                if data is None:
                    return
                yield data
