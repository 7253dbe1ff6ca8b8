"""What a user sees of a run that goes wrong, and of the rest that isn't the curve."""

import pytest

from support import SAMPLE, column, write_jsonl
from support.ranks import attempt, train
from support.reference import base_settings, token_rows

OUT = "train.checkpoint.output_dir"


def test_a_broken_row_on_one_rank_stops_all_with_one_message(tiny, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*token_rows(401), {"input_ids": "oops"}])
    settings = base_settings(tiny, path, data__shuffle=False) | {OUT: tmp_path / "run"}
    attempt(settings, 3).assert_refused("rows.jsonl, line 402", "data.skip_bad_rows")
    outcome = attempt(settings | {"data.skip_bad_rows": True, OUT: tmp_path / "skipping"}, 3)
    assert outcome.status == 0 and "Data: 1 broken rows skipped" in outcome.output


@pytest.mark.parametrize("length", [{}, {"train.max_steps": 5}])
def test_a_run_with_nothing_to_learn_fails(length, tiny, tmp_path):
    settings = base_settings(tiny, SAMPLE / "validation.jsonl", data__max_seq_len=4) | length | {OUT: tmp_path}
    attempt(settings, 2).assert_refused("nothing to learn", "not fitting data.max_seq_len")
    assert not (tmp_path / "model").exists()


def test_several_evaluation_sets_are_reported_by_name(settings, tmp_path):
    rows = {"small": token_rows(2, seed=1), "large": token_rows(30, seed=2)}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", part) for name, part in rows.items()]
    line = train(settings | {"data.eval_path": paths}, tmp_path / "run", 2)[-1]
    counts = {name: sum(x != -100 for row in part for x in row["labels"]) for name, part in rows.items()}
    assert line["eval_loss/small"] != line["eval_loss/large"]
    assert line["eval_loss"] == pytest.approx(
        sum(line[f"eval_loss/{x}"] * counts[x] for x in rows) / sum(counts.values())
    )


def test_the_schedule_follows_the_data_when_steps_are_not_set(tiny, tokens, tmp_path):
    settings = base_settings(tiny, tokens, data__packing=False, train__optimizer__lr_decay_style="linear")
    lines = train(settings | {"train.num_train_epochs": 0.4, "train.optimizer.lr": 6e-3}, tmp_path, 2)
    assert column(lines, "lr")[:6] == pytest.approx([6e-3, 5e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    assert len(lines) == 6


def test_the_resolved_recipe_repeats_the_run(settings, tmp_path):
    first = train(settings, tmp_path / "a")
    assert column(train({}, tmp_path / "b", recipe=[str(tmp_path / "a" / "config.yaml")]), "loss") == column(
        first, "loss"
    )
    fields = {
        "step",
        "epoch",
        "loss",
        "grad_norm",
        "lr",
        "samples",
        "tokens",
        "target_tokens",
        "step_seconds",
        "data_seconds",
    }
    assert set(first[0]) == fields | {"tokens_per_second", "peak_memory_gib"}
