"""TensorBoard and Weights & Biases. Each has a thread of its own, so one that fails or hangs costs only its curves."""

import dataclasses
import io
import itertools
import logging
import os
import queue
import statistics
import sys
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from isotrain.checkpoint.edges.run import Run
from isotrain.common.errors import UserError, import_extra, reason
from isotrain.common.metrics_file import FINGERPRINT, Line
from isotrain.common.secrets import redact

log = logging.getLogger(__name__)

START_SECONDS = 10.0  # the most that training waits for a dashboard to start, which is enough to hear of a bad login
CLOSE_SECONDS = 30.0
_MAX_BACKLOG = 100_000  # steps
_SAMPLE_COLUMNS = ("prompt", "answer", "expected")
_MEAN_LOSS = "train/train_loss"

Entry = tuple[int, Line, Sequence[Line]]  # a step, its scalars by their tags, and its sample answers


class Dashboards:
    """Passes metrics on without waiting. `logged` has the lines of earlier launches."""

    def __init__(self, run: Run, logged: Iterable[Line], resources: ExitStack) -> None:
        self.run = run
        self.unsent: list[Entry] = []
        self.dashboards: list[Dashboard] = []
        self.furthest_step: int | None = None  # that wandb has been sent, until run.json has that
        if run.config.train.tensorboard.enable:
            self.dashboards.append(resources.enter_context(TensorBoard(run)))
        if run.config.train.wandb.enable:
            self.furthest_step = -1 if run.options.overwrite else _furthest_step(run, logged)
            self.dashboards.append(resources.enter_context(Wandb(run, self.furthest_step)))

    def add(self, line: Line, samples: Sequence[Line]) -> None:
        """Groups metrics as transformers' Trainer does."""
        scalars = {}
        for name, value in line.items():
            if name not in ("step", FINGERPRINT):
                scalars[name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"] = value
        self.unsent.append((line["step"], scalars, samples))

    def send(self) -> None:
        """Is called once the folder is this run's, and before its files are cut back."""
        while self.unsent:
            entry = self.unsent.pop(0)
            for dashboard in self.dashboards:
                dashboard.submit(entry)
        if self.furthest_step is not None:
            self.run.update_record(furthest_step=self.furthest_step)
            self.furthest_step = None

    def send_mean_loss(self, logged: Iterable[Line]) -> None:
        with suppress(statistics.StatisticsError):  # no step has a loss
            loss = statistics.fmean(line["loss"] for line in logged if line.get("loss") is not None)
            self.unsent.append((self.run.state.step, {_MEAN_LOSS: loss}, []))
            self.send()


def _furthest_step(run: Run, logged: Iterable[Line]) -> int:
    """Returns the last step that an earlier launch has sent. One whose evaluation was cut short wasn't."""
    furthest: int = run.record.get("furthest_step", -1)
    for line in logged:
        is_awaited = run.state.awaits_evaluation and line["step"] == run.state.step
        if not is_awaited or any(name.startswith("eval_") for name in line):
            furthest = max(furthest, line["step"])
    return furthest


class Dashboard:
    """Runs `serve` in a daemon thread, so that a hang can't block the exit. A bad setting stops only a new run."""

    def __init__(self, run: Run, name: str, module: Any) -> None:
        self.run, self.name, self.module = run, name, module
        self.queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self.error: Exception | None = None
        self.has_warned = self.has_crashed = False
        self.has_started = threading.Event()
        self.thread = threading.Thread(target=self._serve, name="dashboard", daemon=True)

    def serve(self, entries: Iterator[Entry]) -> None:
        raise NotImplementedError

    def abandon(self) -> None:
        """Lets go of whatever could hold up the process's exit."""

    def _serve(self) -> None:
        def entries() -> Iterator[Entry]:
            self.has_started.set()
            yield from iter(self.queue.get, None)

        try:
            self.serve(entries())
        except Exception as error:
            self.error = error
            self.has_started.set()

    def __enter__(self) -> "Dashboard":
        self.thread.start()
        self.has_started.wait(START_SECONDS)
        if isinstance(self.error, UserError) and self.run.checkpoint is None:
            self.abandon()
            raise self.error
        return self

    def submit(self, entry: Entry) -> None:
        if self.queue.qsize() >= _MAX_BACKLOG:
            self.error = self.error or TimeoutError("it has stopped answering")
        if self.error:
            self._warn(self.error)
        else:
            self.queue.put(entry)

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        self.has_crashed = error_type is not None
        self.queue.put(None)
        self.thread.join(CLOSE_SECONDS)
        if self.thread.is_alive():
            self.error = TimeoutError(f"it took over {CLOSE_SECONDS:.0f} s to finish")
        if self.error:
            self._warn(self.error)
            self.abandon()

    def _warn(self, error: Exception) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(f"Going on without {self.name}: {reason(error)}.")


class TensorBoard(Dashboard):
    def __init__(self, run: Run) -> None:
        module = import_extra("torch.utils.tensorboard", "train.tensorboard.enable", "tensorboard")
        super().__init__(run, "TensorBoard", module)
        self.first_step = run.state.step if run.starts_folder else run.state.step + 1  # a baseline replaces any other

    def serve(self, entries: Iterator[Entry]) -> None:
        first = next(entries, None)  # it waits for that, since a new file of events hides the curves of an earlier run
        if first is None:
            return
        writer = self.module.SummaryWriter(self.run.folder / "runs", purge_step=self.first_step)
        for step, scalars, samples in itertools.chain([first], entries):
            for number, sample in enumerate(samples, 1):  # text is read as Markdown, so each is an indented block
                names = [name for name in _SAMPLE_COLUMNS if name in sample]
                parts = [f"{name}:\n\n{textwrap.indent(sample[name], '    ')}" for name in names]
                writer.add_text(f"samples/{number}", "\n\n".join(parts), step)
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)
            writer.flush()
        writer.close()


class Wandb(Dashboard):
    """wandb can't take steps back, so after a resume it gets only those beyond `furthest_step`."""

    def __init__(self, run: Run, furthest_step: int) -> None:
        super().__init__(run, "wandb", import_extra("wandb", "train.wandb.enable", "wandb"))
        self.furthest_step = furthest_step

    def serve(self, entries: Iterator[Entry]) -> None:
        session = self._start()
        for step, scalars, samples in entries:
            if _MEAN_LOSS in scalars and len(scalars) == 1:
                session.summary.update(scalars)
            elif step > self.furthest_step:
                rows = [[step, *(sample.get(name, "") for name in _SAMPLE_COLUMNS)] for sample in samples]
                tables = {"eval/samples": self.module.Table(["step", *_SAMPLE_COLUMNS], rows)} if rows else {}
                session.log(scalars | tables, step=step, commit=True)
        session.finish(exit_code=int(self.has_crashed))

    def _start(self) -> Any:
        wandb, run, options = self.module, self.run, self.run.config.train.wandb
        argv, stdin = sys.argv, sys.stdin
        sys.stdin = io.StringIO()  # on a terminal wandb would ask for a login, in a thread that nobody waits for
        sys.argv = redact(argv)  # wandb records the command line, and has no setting for it
        try:
            return wandb.init(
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

    def abandon(self) -> None:
        """Ends wandb's session from a thread that nobody waits for. At exit, wandb would wait for it without limit."""

        def tear_down() -> None:
            with suppress(Exception):
                self.module.teardown()

        thread = threading.Thread(target=tear_down, name="dashboard", daemon=True)
        thread.start()
        thread.join(timeout=2)
