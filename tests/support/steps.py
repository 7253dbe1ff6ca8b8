"""A way into the steps of the real loop, for tests that measure one. It patches, so it needs a process of its own."""

from isotrain.training import loop


def around_each_step(context):
    """Runs each step, from its first micro-batch to its log, inside `context(model, optimizer, step)`."""
    steps = loop._steps

    def wrapped(source, run, checkpointer):
        for step in steps(source, run, checkpointer):
            with context(checkpointer.model, checkpointer.optimizer, step):
                yield step

    loop._steps = wrapped
