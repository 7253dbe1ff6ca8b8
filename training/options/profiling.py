"""`train.profile`: a trace of a few steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from isotrain.configs.schema import ProfileConfig

log = logging.getLogger(__name__)


@contextmanager
def profiling(config: ProfileConfig, path: Path) -> Iterator[Callable[[], None]]:
    """Writes a trace of the steps that the recipe names. It gives a function to call after each step."""
    warmup = min(1, config.start_step - 1)
    schedule = torch.profiler.schedule(
        wait=config.start_step - 1 - warmup, warmup=warmup, active=config.steps, repeat=1
    )
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda trace: trace.export_chrome_trace(str(path))
    ) as profiler:
        yield profiler.step
    if not path.exists():
        log.warning("The run ended before train.profile.start_step, so there is no trace.")
