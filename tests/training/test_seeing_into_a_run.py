"""`train.stop_step`, the loss by source, evaluation on a budget, and what a run keeps of its log."""

import json
import re

import pytest
import torch

from isotrain.training.options import evaluation
from support import column, e2e, flags, metrics, timeless, write_jsonl
from support.models import load_plain
from support.ranks import attempt, spawn, train
from support.reference import base_settings, loss_sum, open_corpus, streamed_rows, token_rows

OUT = "train.checkpoint.output_dir"


def test_stop_step_saves_and_leaves_the_schedule_alone(settings, tokens, tmp_path):
    settings = settings | {"train.checkpoint.save_steps": 100, "data.eval_path": tokens}
    whole = train(settings, tmp_path / "whole", 2)
    for _ in range(2):  # the same command again trains no further
        assert timeless(train(settings | {"train.stop_step": 2}, tmp_path / "run", 2)) == timeless(whole[:2])
    assert (tmp_path / "run/checkpoints/global_step_2").exists() and not (tmp_path / "run/model").exists()
    assert timeless(train(settings | {"train.stop_step": 4}, tmp_path / "run", 2)) == timeless(whole)
    assert (tmp_path / "run/model").exists() and whole[-1]["eval_seconds"] > 0 and "eval_seconds" not in whole[0]


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {"train.accelerator.ulysses_size": 2}),
        (1, {"train.z_loss": 0.5, "data.weights_by": "tokens"}),
        (3, {"data.isolate_documents": False, "train.global_batch_size": 2}),
        e2e(3, {"train.bitwise": True}),
        e2e(2, {"data.packing": False, "data.weights": [1, 1], "train.pad_to_length": True}),
    ],
)
def test_each_source_has_the_loss_that_plain_transformers_gives_its_targets(ranks, changes, tiny, tmp_path):
    rows = {"web": token_rows(40, seed=1, longest=20), "code": token_rows(40, seed=2, longest=20)}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", of_source) for name, of_source in rows.items()]
    settings = base_settings(tiny, paths, data__weights=[2, 1], train__max_steps=1) | changes
    (line,) = train(settings, tmp_path / "run", ranks)

    model, losses = load_plain(tiny), {name: [] for name in rows}
    for row in streamed_rows(settings, 1)[0]:
        for group in [row] if "data.isolate_documents" in changes else [[document] for document in row]:
            ids, labels = (torch.tensor(sum(column(group, name), [])) for name in ("input_ids", "labels"))  # noqa: RUF017
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
            names = ["web" if document in rows["web"] else "code" for document in group for _ in document["labels"]]
            for name, loss, label in zip(names[1:], each.tolist(), labels[1:], strict=True):
                losses[name] += [loss] if label != -100 else []
    for name, values in losses.items():
        assert line[f"loss/{name}"] == pytest.approx(sum(values) / len(values), rel=1e-5)


def test_pairs_have_a_loss_by_source_too(tiny, tmp_path):
    """Each source repeats one pair, so a run on that source alone gives its loss."""
    pairs = {name: {"prompt": "Say:", "chosen": f" {name}", "rejected": " no"} for name in ("gold", "Paris")}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", [pair] * 9) for name, pair in pairs.items()]
    settings = base_settings(tiny, paths, dpo__loss_type="simpo", train__max_steps=2, train__optimizer__lr=0)
    _, mixed = train(settings | {"data.weights": [1, 1]}, tmp_path / "mixed", 2, task="dpo")
    for name, path in zip(pairs, paths, strict=True):
        _, alone = train(settings | {"data.train_path": path}, tmp_path / name, task="dpo")
        assert mixed[f"loss/{name}"] == pytest.approx(alone["loss"], rel=1e-5) and f"loss/{name}" not in alone


def test_eval_max_tokens_takes_the_same_rows_from_all_over_a_set(settings, tiny, tmp_path):
    rows = token_rows(400, seed=5)
    held = [write_jsonl(tmp_path / "large.jsonl", rows), write_jsonl(tmp_path / "small.jsonl", rows[:3])]
    settings = settings | {"data.eval_path": held, "data.eval_max_tokens": 600, "train.max_steps": 0}
    chosen = [record.decode() for record in open_corpus(settings)[1].eval_sets["large"].records()]
    assert 600 <= sum(len(row["input_ids"]) for row in chosen) < 640
    assert {rows.index(row) // 100 for row in chosen} == {0, 1, 2, 3}

    model = load_plain(tiny)
    other = {"train.global_batch_size": 7, "train.seed": 1, "data.packing": False}
    for ranks, changes in [(1, {}), (3, other)]:
        (line,) = train(settings | changes, tmp_path / str(ranks), ranks)
        for name, part in [("large", chosen), ("small", rows[:3])]:
            sums, counts = zip(*(loss_sum(model, row) for row in part), strict=True)
            assert line[f"eval_loss/{name}"] == pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)


def with_progress_at_once(argv):
    from isotrain.tasks import train_text

    evaluation._PROGRESS_SECONDS = 0
    train_text.main(argv)


def test_a_long_evaluation_shows_its_progress(settings, tokens, tmp_path):
    argv = flags(settings | {"data.eval_path": tokens, "train.max_steps": 0, OUT: tmp_path})
    output = spawn(1, with_progress_at_once, argv).output.partition("Folder:")[2]
    shares = list(map(int, re.findall(r"Evaluation set tokens: (\d+)%", output)))
    assert len(shares) > 2 and shares == sorted(shares) and 0 < shares[0] < 50 < shares[-1] <= 100


def test_the_folder_keeps_what_each_launch_printed_and_dropped(tiny, tmp_path):
    rows = [*token_rows(30), *[{"input_ids": [5, 6], "labels": [-100, -100]}] * 3]
    settings = base_settings(tiny, write_jsonl(tmp_path / "rows.jsonl", rows), train__checkpoint__save_steps=100)
    settings |= {OUT: tmp_path / "run", "model.lora.rank": 2}
    printed = attempt(settings | {"train.stop_step": 1}, 2).output + attempt(settings, 2).output
    log = (tmp_path / "run/isotrain.log").read_text()
    assert re.sub(r"(?m)^[\d-]{10} [\d:]{8} ", "", log) == printed
    assert "warning: model.lora.rank does nothing" in log and "3 rows dropped" in log and "Exported" in log
    assert json.loads((tmp_path / "run/run.json").read_text())["data_counts"] == {"read": 33, "empty": 3}

    failing = settings | {"train.checkpoint.overwrite": True, "train.optimizer.lr": 1e5, "train.max_steps": 6}
    message = attempt(failing).output.partition("isotrain: ")[2]
    assert message and (tmp_path / "run/isotrain.log").read_text().endswith(message) and metrics(tmp_path / "run")
    assert [path.read_text() for path in tmp_path.glob("run/replaced-*/isotrain.log")] == [log]
