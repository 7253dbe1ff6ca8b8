"""Where a step's metrics go: metrics.jsonl, the terminal, TensorBoard and wandb. Only the first rank has one."""

import dataclasses
import logging
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.checkpoint.files import replace_file
from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError, import_extra, reason, writing
from isotrain.configs.metrics_file import Line, read_metrics, to_json

log = logging.getLogger(__name__)

_SHOWN = ("loss", "reward", "accuracy", "grad_norm")


class Monitor(ExitStack):
    def __init__(self, run: Run, progress: float) -> None:
        super().__init__()
        self.path, step, config = run.folder / "metrics.jsonl", run.state.step, run.config.train
        self.began = (time.monotonic(), progress)
        self.files: dict[Path, BinaryIO] = {}
        lines = self._open(self.path, step)
        self.examples = run.folder / "completions.jsonl"
        if run.config.task == "rl":
            self._open(self.examples, step)
        with writing(run.folder):
            # wandb can't take steps back, so after a resume it gets only those that it hasn't seen.
            self.wandb_step = max([run.record.get("furthest_step", 0), *(line["step"] for line in lines)])
            run.update_record(furthest_step=self.wandb_step)
        self.losses = [line["loss"] for line in lines if line["step"] <= step and line["loss"] is not None]
        self.step = step

        self.board: Any = None
        if config.tensorboard.enable:
            tensorboard = import_extra("torch.utils.tensorboard", "train.tensorboard.enable", "tensorboard")
            self.board = self.enter_context(tensorboard.SummaryWriter(run.folder / "runs", purge_step=step + 1))
        self.wandb = self.enter_context(_start_wandb(run)) if config.wandb.enable else None
        self.bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = self.enter_context(tqdm(total=1.0, initial=progress, bar_format=layout, dynamic_ncols=True))
            self.enter_context(logging_redirect_tqdm([logging.getLogger("isotrain")]))

    def _open(self, path: Path, step: int) -> list[Line]:
        """Give what the file held, and cut it back to `step`: the rest will be trained again."""
        with writing(path):
            lines = read_metrics(path) if path.exists() else []
            replace_file(path, "".join(to_json(line) + "\n" for line in lines if line["step"] <= step))
            self.files[path] = self.enter_context(open(path, "ab", buffering=0))  # noqa: SIM115
        return lines

    def write(self, line: Line, progress: float, examples: Sequence[Line]) -> None:
        self.step = line["step"]
        for path, entry in [*((self.examples, example) for example in examples), (self.path, line)]:
            with writing(path):
                self.files[path].write(to_json({"step": self.step} | entry | {"step": self.step}).encode() + b"\n")
        self.losses += [line["loss"]] if math.isfinite(line["loss"]) else []
        tagged = {
            name.replace("eval_", "eval/", 1) if name.startswith("eval_") else f"train/{name}": value
            for name, value in line.items()
            if name != "step"
        }
        for tag, value in tagged.items() if self.board else ():
            self.board.add_scalar(tag, value, self.step)
        if self.wandb and self.step > self.wandb_step:
            self.wandb.log(tagged, step=self.step, commit=True)
        self._show(line, min(progress, 1.0))

    def _show(self, line: Line, progress: float) -> None:
        since, start = self.began
        left = (time.monotonic() - since) * (1 - progress) / max(progress - start, 1e-9)
        parts = [f"step {self.step}", *(f"{name} {line[name]:.4f}" for name in _SHOWN if name in line)]
        parts += [
            f"lr {line['lr']:.2e}",
            f"{line['tokens_per_second']:,.0f} tok/s",
            f"{tqdm.format_interval(left)} left",
        ]
        if self.bar is None:
            log.info(f"{progress:4.0%} | " + " | ".join(parts))
        else:
            self.bar.n = progress
            self.bar.set_description_str(", ".join(part for part in parts if not part.startswith(("lr", "grad"))))
        if results := [f"{name} {value:.4f}" for name, value in line.items() if name.startswith("eval_")]:
            log.info(f"Evaluation at step {self.step}: {', '.join(results)}")

    def flush(self) -> None:
        """Before a checkpoint, so that no step that it covers can go missing."""
        for path, file in self.files.items():
            with writing(path):
                os.fsync(file.fileno())
        if self.board:
            self.board.flush()

    def finish(self) -> None:
        if self.losses and self.board:
            self.board.add_scalar("train/train_loss", statistics.fmean(self.losses), self.step)
        if self.losses and self.wandb:
            self.wandb.summary["train/train_loss"] = statistics.fmean(self.losses)


def _start_wandb(run: Run) -> Any:
    wandb, options = import_extra("wandb", "train.wandb.enable", "wandb"), run.config.train.wandb
    try:
        return wandb.init(
            project=options.project,
            name=options.name or run.folder.resolve().name,
            id=run.record["id"],
            resume="allow",
            dir=run.folder,
            config=dataclasses.asdict(run.config),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb could not start: {reason(error)}. Run `wandb login`, set WANDB_MODE=offline, "
            "or set train.wandb.enable to false."
        ) from None
