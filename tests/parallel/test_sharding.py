"""What each mode really communicates."""

import json
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isotrain.tasks import train_text
from support import FSDP, flags
from support.fp32_models import save_fp32_model
from support.models import save_tiny_model
from support.ranks import spawn
from support.steps import around_each_step

BLOCKS, MICRO_BATCHES = 2, 3
UNITS = BLOCKS + 1  # FSDP shards each block, and the rest as one
GATHERED_AGAIN = BLOCKS - 1  # for the backward pass, which finds the last block still gathered


def count_one_step(argv, path):
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            # The metrics travel as fp64, and their names as pickled bytes with int64 lengths.
            dtypes = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
            is_metrics = not dtypes & {torch.float32, torch.bfloat16}
            for kind in ("allgather", "reduce_scatter", "allreduce"):
                counts[kind] += operation.namespace == "c10d" and kind in operation.name() and not is_metrics
            return operation(*args, **kwargs or {})

    @contextmanager
    def counted(model, optimizer, step):
        counts["held"] = sum(x.to_local().numel() for x in model.parameters()) / sum(
            x.numel() for x in model.parameters()
        )
        with Counting():
            yield

    around_each_step(counted)
    train_text.main(argv)
    path.write_text(json.dumps(counts))


ZERO2 = {FSDP + "reshard_after_forward": False}
KEPT = {FSDP + "reshard_after_backward": False}
EVERY_UNIT = MICRO_BATCHES * UNITS
ZERO3_GATHERS = MICRO_BATCHES * (UNITS + GATHERED_AGAIN)


@pytest.mark.parametrize(
    ("ranks", "changes", "gathers", "scatters", "reduces", "held"),
    [
        (2, {}, ZERO3_GATHERS, EVERY_UNIT, 0, 0.5),
        (2, {FSDP + "fsdp_mode": "ddp"}, 0, 0, UNITS, 1),
        pytest.param(2, ZERO2, EVERY_UNIT, EVERY_UNIT, 0, 0.5, marks=pytest.mark.e2e),
        pytest.param(2, KEPT, UNITS + MICRO_BATCHES * GATHERED_AGAIN, EVERY_UNIT, 0, 0.5, marks=pytest.mark.e2e),
        pytest.param(2, ZERO2 | KEPT, UNITS, EVERY_UNIT, 0, 0.5, marks=pytest.mark.e2e),
        pytest.param(
            4, {"train.accelerator.dp_replicate_size": 2}, ZERO3_GATHERS, EVERY_UNIT, UNITS, 0.5, marks=pytest.mark.e2e
        ),
    ],
)
def test_collectives_in_a_step(ranks, changes, gathers, scatters, reduces, held, settings, tmp_path):
    step = {
        "train.max_steps": 1,
        "train.global_batch_size": ranks * MICRO_BATCHES,
        "train.checkpoint.output_dir": tmp_path,
    }
    outcome = spawn(ranks, count_one_step, flags(settings | step | changes), tmp_path / "counts.json")
    assert outcome.status == 0, outcome.output
    expected = {"allgather": gathers, "reduce_scatter": scatters, "allreduce": reduces, "held": held}
    assert json.loads((tmp_path / "counts.json").read_text()) == expected


@pytest.mark.e2e
def test_an_untied_embedding_and_head_are_gathered_once_each(settings, tmp_path):
    step = {"train.max_steps": 1, "train.global_batch_size": 2, "train.checkpoint.output_dir": tmp_path / "run"}
    argv = flags(settings | step | {"model.model_path": save_tiny_model(tmp_path / "source", "llama")})
    outcome = spawn(2, count_one_step, argv, tmp_path / "counts.json")
    assert outcome.status == 0, outcome.output
    expected = {"allgather": UNITS + 2 + GATHERED_AGAIN, "reduce_scatter": UNITS + 2, "allreduce": 0, "held": 0.5}
    assert json.loads((tmp_path / "counts.json").read_text()) == expected


@pytest.mark.e2e
@pytest.mark.parametrize(("precision", "more"), [("bf16", 1), ("fp32", 0)])
def test_weights_that_stay_in_fp32_cost_one_more_group(precision, more, settings, tmp_path):
    step = {"train.max_steps": 1, "train.global_batch_size": 2, "train.checkpoint.output_dir": tmp_path / "run"}
    model = {"model.model_path": save_fp32_model(tmp_path / "source"), "train.precision": precision}
    outcome = spawn(2, count_one_step, flags(settings | step | model), tmp_path / "counts.json")
    assert outcome.status == 0, outcome.output
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert (counts["allgather"], counts["reduce_scatter"]) == (UNITS + GATHERED_AGAIN + more, UNITS + more)


def use_an_operation_that_cannot_repeat(argv):
    train_text.language_model = lambda *_: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    train_text.main(argv)


def test_deterministic_mode_raises_rather_than_warns(settings, tmp_path):
    argv = flags(settings | {"train.enable_full_determinism": True, "train.checkpoint.output_dir": tmp_path})
    outcome = spawn(1, use_an_operation_that_cannot_repeat, argv)
    assert outcome.status and "RuntimeError: put_ does not have a deterministic implementation" in outcome.output
