"""Unpacked rows are balanced by length over ranks, to even out their work."""

import json
import random

import pytest
import torch.distributed as dist

from isotrain.configs.schema import AcceleratorConfig
from isotrain.parallel.mesh import build_mesh
from isotrain.tasks import train_text
from isotrain.tasks.tools import plan
from isotrain.training.options.balancing import balance_by_length
from support import assert_same_curve, flags, metrics, write_jsonl
from support.models import load_plain
from support.ranks import spawn
from support.reference import base_settings, plain_loop


@pytest.mark.parametrize("seed", range(40))
def test_every_row_is_assigned_once_and_no_micro_batch_overflows(seed):
    rng = random.Random(seed)
    count, room, ranks = rng.randrange(40), rng.randint(1, 8), rng.randint(1, 8)
    lengths = [rng.randint(1, 500) for _ in range(count)]
    sizes = [rng.randint(1, room) if seed % 2 else 1 for _ in range(count)]
    by_rank = balance_by_length(lengths, sizes, room, ranks)
    batches = [batch for rank_batches in by_rank for batch in rank_batches]
    assert sorted(row for batch in batches for row in batch) == list(range(count))
    assert all(0 < sum(sizes[row] for row in batch) <= room for batch in batches)
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1
    if not seed % 2:
        assert max(map(len, by_rank)) == -(-count // (room * ranks))


def test_micro_batches_that_run_together_are_alike():
    assert balance_by_length([10, 90, 80, 20], [1] * 4, 1, 2) == [[[1], [0]], [[2], [3]]]


def test_neighbours_stay_few_in_a_large_job():
    with plan._fake_world(48) as (world, _):
        mesh = build_mesh(AcceleratorConfig(ulysses_size=4), world)
        assert dist.get_process_group_ranks(mesh.sequence_group) == [0, 1, 2, 3]
        assert dist.get_process_group_ranks(mesh.balancing_group) == [0, 4, 8, 12, 16, 20]


def note_tokens(argv, folder):
    objective, seen = train_text.language_model, []

    def noted(model, batch):
        seen.append(sum(map(len, batch.samples)))
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
        return objective(model, batch)

    train_text.language_model = noted
    train_text.main(argv)


@pytest.mark.parametrize("ulysses", [1, pytest.param(2, marks=pytest.mark.e2e)])
def test_ranks_take_equal_shares_of_long_and_short_rows_and_the_result_stays(ulysses, tiny, tmp_path):
    rng = random.Random(0)
    texts = [[rng.randrange(100) for _ in range(length)] for length in (40, 30, 5, 15)]
    rows = [{"input_ids": ids, "labels": ids} for ids in texts]
    settings = base_settings(tiny, write_jsonl(tmp_path / "rows.jsonl", rows), data__packing=False, data__shuffle=False)
    settings |= {"train.max_steps": 1, "train.micro_batch_size": 2, "train.accelerator.ulysses_size": ulysses}
    outcome = spawn(2 * ulysses, note_tokens, flags(settings | {"train.checkpoint.output_dir": tmp_path}), tmp_path)
    assert outcome.status == 0, outcome.output
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2 * ulysses)] == [[45]] * 2 * ulysses
    assert_same_curve(metrics(tmp_path), plain_loop(load_plain(tiny), [rows]))
