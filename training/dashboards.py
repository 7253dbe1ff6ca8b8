"""TensorBoard and Weights & Biases, each used only if the recipe enables it."""

import dataclasses
from contextlib import ExitStack
from typing import Any

from isotrain.checkpoint.run import Run
from isotrain.configs.errors import UserError, import_extra, reason
from isotrain.configs.metrics_file import Line


class Dashboards(ExitStack):
    """wandb can't take steps back, so after a resume it gets only those beyond `furthest_step`."""

    def __init__(self, run: Run, furthest_step: int) -> None:
        super().__init__()
        self.furthest_step = furthest_step
        self.tensorboard: Any = None
        self.wandb: Any = None
        if run.config.train.tensorboard.enable:
            module = import_extra("torch.utils.tensorboard", "train.tensorboard.enable", "tensorboard")
            writer = module.SummaryWriter(run.folder / "runs", purge_step=run.state.step + 1)
            self.tensorboard = self.enter_context(writer)
        if run.config.train.wandb.enable:
            self.wandb = self.enter_context(_start_wandb(run))

    def write(self, line: Line, step: int) -> None:
        scalars = {_tag(name): value for name, value in line.items() if name != "step"}
        if self.tensorboard:
            for tag, value in scalars.items():
                self.tensorboard.add_scalar(tag, value, step)
        if self.wandb and step > self.furthest_step:
            self.wandb.log(scalars, step=step, commit=True)

    def write_mean_loss(self, loss: float, step: int) -> None:
        if self.tensorboard:
            self.tensorboard.add_scalar("train/train_loss", loss, step)
        if self.wandb:
            self.wandb.summary["train/train_loss"] = loss

    def flush(self) -> None:
        if self.tensorboard:
            self.tensorboard.flush()


def _tag(name: str) -> str:
    """Groups metrics as transformers' Trainer does."""
    if name.startswith("eval_"):
        return f"eval/{name.removeprefix('eval_')}"
    return f"train/{name}"


def _start_wandb(run: Run) -> Any:
    wandb = import_extra("wandb", "train.wandb.enable", "wandb")
    options = run.config.train.wandb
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
