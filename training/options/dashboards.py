"""TensorBoard and Weights & Biases, each used only if the recipe enables it.

Each is served by a thread of its own, so one that fails or hangs costs only its own curves.
"""

import dataclasses
import io
import logging
import os
import queue
import sys
import textwrap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError, import_extra, reason
from isotrain.common.metrics_file import FINGERPRINT, Line
from isotrain.common.secrets import redact

log = logging.getLogger(__name__)

START_SECONDS = 10.0  # the most that training waits for a dashboard to start, which is enough to hear of a bad login
CLOSE_SECONDS = 30.0
_MAX_BACKLOG = 100_000  # calls
_SAMPLE_COLUMNS = ("prompt", "answer", "expected")


class Dashboards:
    """Passes metrics on without waiting. Only the start of a new run can fail, and only for a mistake of the user's."""

    def __init__(self, run: Run, furthest_step: int) -> None:
        dashboards: list[_TensorBoard | _Wandb] = []
        if run.config.train.tensorboard.enable:
            dashboards.append(_TensorBoard(run))
        if run.config.train.wandb.enable:
            dashboards.append(_Wandb(run, furthest_step))
        self.workers = [_Worker(dashboard) for dashboard in dashboards]
        for worker in self.workers:
            worker.has_started.wait(START_SECONDS)
            if isinstance(worker.error, UserError) and run.checkpoint is None:
                worker.has_warned = True  # the error says it
                self.__exit__(UserError)
                raise worker.error

    def write(self, line: Line, samples: Sequence[Line]) -> None:
        scalars = {_tag(name): value for name, value in line.items() if name not in ("step", FINGERPRINT)}
        for worker in self.workers:
            if samples:  # first, since the scalars end the step
                worker.submit(partial(worker.dashboard.write_samples, samples, line["step"]))
            worker.submit(partial(worker.dashboard.write, dict(scalars), line["step"]))

    def write_mean_loss(self, loss: float, step: int) -> None:
        for worker in self.workers:
            worker.submit(partial(worker.dashboard.write_mean_loss, loss, step))

    def flush(self) -> None:
        for worker in self.workers:
            worker.submit(worker.dashboard.flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        for worker in self.workers:
            worker.close(has_crashed=error_type is not None)


class _Worker:
    """Makes a dashboard's calls in order, until one fails. Its thread is a daemon, so a hang can't block the exit."""

    def __init__(self, dashboard: "_TensorBoard | _Wandb") -> None:
        self.dashboard = dashboard
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.error: Exception | None = None
        self.has_warned = False
        self.has_started = threading.Event()
        self.thread = threading.Thread(target=self._serve, name="dashboard", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            self.dashboard.start()
            self.has_started.set()
            for call in iter(self.calls.get, None):
                call()
        except Exception as error:
            self.error = error
            self.has_started.set()

    def submit(self, call: Callable[[], None]) -> None:
        if self.calls.qsize() >= _MAX_BACKLOG:
            self.error = self.error or TimeoutError("it has stopped answering")
        if self.error:
            self._warn(self.error)
        else:
            self.calls.put(call)

    def close(self, has_crashed: bool) -> None:
        self.calls.put(partial(self.dashboard.close, has_crashed))
        self.calls.put(None)
        self.thread.join(CLOSE_SECONDS)
        if self.thread.is_alive():
            self.error = TimeoutError(f"it took over {CLOSE_SECONDS:.0f} s to finish")
        if self.error:
            self._warn(self.error)
            self.dashboard.abandon()

    def _warn(self, error: Exception) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(f"Going on without {self.dashboard.name}: {reason(error)}. metrics.jsonl has every step.")


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, run: Run) -> None:
        self.module = import_extra("torch.utils.tensorboard", "train.tensorboard.enable", "tensorboard")
        self.folder, self.first_step = run.folder / "runs", run.state.step + 1
        if run.starts_folder:  # its baseline replaces any earlier one
            self.first_step = run.state.step
        self.writer: Any = None

    def start(self) -> None:
        """It waits for the first value, since a new file of events hides the curves of an earlier run."""

    def _opened(self) -> Any:
        if self.writer is None:
            self.writer = self.module.SummaryWriter(self.folder, purge_step=self.first_step)
        return self.writer

    def write(self, scalars: Line, step: int) -> None:
        for tag, value in scalars.items():
            self._opened().add_scalar(tag, value, step)

    def write_samples(self, samples: Sequence[Line], step: int) -> None:
        """TensorBoard reads text as Markdown, so each goes in as an indented block, which is shown as it is."""
        for number, sample in enumerate(samples, 1):
            names = [name for name in _SAMPLE_COLUMNS if name in sample]
            parts = [f"{name}:\n\n{textwrap.indent(sample[name], '    ')}" for name in names]
            self._opened().add_text(f"samples/{number}", "\n\n".join(parts), step)

    def write_mean_loss(self, loss: float, step: int) -> None:
        self.write({"train/train_loss": loss}, step)

    def flush(self) -> None:
        if self.writer is not None:
            self.writer.flush()

    def close(self, has_crashed: bool) -> None:
        if self.writer is not None:
            self.writer.close()

    def abandon(self) -> None:
        """It leaves nothing that could hold up the process's exit."""


class _Wandb:
    """wandb can't take steps back, so after a resume it gets only those beyond `furthest_step`."""

    name = "wandb"

    def __init__(self, run: Run, furthest_step: int) -> None:
        self.module = import_extra("wandb", "train.wandb.enable", "wandb")
        self.run, self.furthest_step = run, furthest_step

    def start(self) -> None:
        wandb, run, options = self.module, self.run, self.run.config.train.wandb
        argv, stdin = sys.argv, sys.stdin
        sys.stdin = io.StringIO()  # on a terminal wandb would ask for a login, in a thread that nobody waits for
        sys.argv = redact(argv)  # wandb records the command line, and has no setting for it
        try:
            self.wandb_run = wandb.init(
                project=options.project or os.environ.get("WANDB_PROJECT") or "isotrain",
                name=options.name or os.environ.get("WANDB_NAME") or run.folder.resolve().name,
                id=run.record["id"],
                resume="allow",
                dir=run.folder,
                config=redact(dataclasses.asdict(run.config)),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UserError(
                f"wandb could not start: {reason(error)}. Run `wandb login`, set WANDB_MODE=offline, "
                "or set train.wandb.enable to false."
            ) from None
        finally:
            sys.argv, sys.stdin = argv, stdin

    def write(self, scalars: Line, step: int) -> None:
        if step > self.furthest_step:
            self.wandb_run.log(scalars, step=step, commit=True)

    def write_samples(self, samples: Sequence[Line], step: int) -> None:
        if step > self.furthest_step:
            rows = [[step, *(sample.get(name, "") for name in _SAMPLE_COLUMNS)] for sample in samples]
            table = self.module.Table(columns=["step", *_SAMPLE_COLUMNS], data=rows)
            self.wandb_run.log({"eval/samples": table}, step=step, commit=False)

    def write_mean_loss(self, loss: float, step: int) -> None:
        self.wandb_run.summary["train/train_loss"] = loss

    def flush(self) -> None:
        """wandb's helper process writes by itself."""

    def close(self, has_crashed: bool) -> None:
        self.wandb_run.finish(exit_code=int(has_crashed))

    def abandon(self) -> None:
        """Ends wandb's session from a thread that nobody waits for. At exit, wandb would wait for it without limit."""

        def tear_down() -> None:
            with suppress(Exception):
                self.module.teardown()

        thread = threading.Thread(target=tear_down, name="dashboard", daemon=True)
        thread.start()
        thread.join(timeout=2)


def _tag(name: str) -> str:
    """Groups metrics as transformers' Trainer does."""
    if name.startswith("eval_"):
        return f"eval/{name.removeprefix('eval_')}"
    return f"train/{name}"
