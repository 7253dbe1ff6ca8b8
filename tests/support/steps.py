"""A way into the steps of the real loop, for tests that measure one. It patches, so it needs a process of its own."""

from isotrain.training.loop import Training


def around_each_step(context):
    """Runs each step, from its first micro-batch to its log, inside `context(model, optimizer, step)`."""
    steps = Training.steps

    def wrapped(training):
        for step in steps(training):
            with context(training.job.model, training.optimizer, step.data):
                yield step

    Training.steps = wrapped
