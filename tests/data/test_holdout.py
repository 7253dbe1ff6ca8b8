"""`data.eval_fraction`."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain.common.errors import UserError
from isotrain.data.order import ONE_EPOCH
from isotrain.data.stream import Stream
from support import SAMPLE, assert_same_curve, column, write_jsonl
from support.ranks import attempt, train
from support.reference import base_settings, open_corpus


def corpus_of(path, fraction=0.25, **more):
    return open_corpus(base_settings(SAMPLE, path, data__eval_fraction=fraction, **more))


def texts_of(config, corpus, eval_set=None):
    """Returns the texts of one pass, and the epoch progress after each step."""
    stream = Stream(corpus, config.train, range(config.train.global_batch_size), eval_set=eval_set)
    texts, progress = [], [0]
    for step in stream:
        texts += [corpus.tokenizer.decode(item.sample.ids, skip_special_tokens=True) for item in step.taken]
        progress.append(progress[-1] + step.epoch_progress / ONE_EPOCH)
        if not step.has_more:
            return texts, progress[1:]


def held_out(path, **more):
    config, corpus = corpus_of(path, **more)
    return texts_of(config, corpus, corpus.eval_sets["held_out"])[0]


@pytest.fixture
def rows():
    return [{"text": f"Row number {number}."} for number in range(400)]


def test_each_row_is_on_one_side_and_the_trained_ones_make_an_epoch(rows, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    trained, progress = texts_of(*corpus_of(path))
    held = held_out(path)
    assert sorted(trained + held) == sorted(row["text"] for row in rows)
    assert len(held) == pytest.approx(100, abs=25)
    assert progress[-1] == pytest.approx(1) and progress[0] == pytest.approx(1 / len(progress), rel=0.3)


def test_the_choice_is_the_one_that_checkpoints_rely_on(rows, tmp_path):
    held = held_out(write_jsonl(tmp_path / "rows.jsonl", rows[:20]))
    assert sorted(int(text.split()[-1][:-1]) for text in held) == [1, 2, 5, 8, 10, 14, 16, 19]


def test_the_side_depends_on_the_text_alone(rows, tmp_path, small_windows):
    expected = sorted(held_out(write_jsonl(tmp_path / "rows.jsonl", rows)))
    random.Random(0).shuffle(rows)
    table = pa.Table.from_pylist([row | {"id": number} for number, row in enumerate(rows)])
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=30)
    assert sorted(held_out(tmp_path / "rows.parquet", train__seed=7, train__global_batch_size=3)) == expected
    assert set(held_out(tmp_path / "rows.parquet", fraction=0.1)) < set(expected)


def test_duplicates_in_any_spelling_are_on_one_side(tmp_path):
    chats = []
    for number in range(60):
        question, answer = f"Is it {number}?", f"It is {number}."
        chats.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
        turns = [{"from": "human", "value": question + " "}, {"from": "gpt", "value": answer.replace(" ", "  ")}]
        chats += [{"id": number, "conversations": turns}, {"instruction": question, "output": answer}]
    path = write_jsonl(tmp_path / "chats.jsonl", chats)

    def numbers(texts):
        return [text.partition("?")[0].split()[-1] for text in texts]

    held, trained = numbers(held_out(path)), numbers(texts_of(*corpus_of(path))[0])
    assert held and len(held) == 3 * len(set(held)) and set(held).isdisjoint(trained)


def test_each_source_of_a_mix_has_its_own_set_beside_the_named_ones(rows, tmp_path):
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", rows[start::3]) for start, name in enumerate("abc")]
    _, corpus = corpus_of(paths[:2], data__weights=[1, 1], data__eval_path=paths[2])
    assert list(corpus.eval_sets) == ["c", "held_out_a", "held_out_b"]


def test_a_lane_that_only_meets_held_out_rows_does_not_spin(rows, tmp_path):
    held = set(held_out(write_jsonl(tmp_path / "rows.jsonl", rows)))
    two = [next(row for row in rows if (row["text"] in held) == side) for side in (True, False)]
    path = write_jsonl(tmp_path / "two.jsonl", two)
    config, corpus = corpus_of(path, data__shuffle=False, train__global_batch_size=2, train__max_steps=2)
    step = next(Stream(corpus, config.train, range(2)))
    assert {corpus.tokenizer.decode(x.sample.ids, skip_special_tokens=True) for x in step.taken} == {two[1]["text"]}


@pytest.mark.parametrize(
    ("fraction", "limit", "words"),
    [
        (1e-9, None, "none of the data's 400"),
        (0.999999999, None, "every row"),
        (0.25, "MOST_SCANNED_BYTES", "move a file or two"),
        (0.25, "MOST_HELD_BYTES", "in every rank's memory"),
    ],
)
def test_a_share_that_cannot_work_is_refused(fraction, limit, words, rows, tmp_path, monkeypatch):
    if limit:
        monkeypatch.setattr(f"isotrain.data.options.holdout.{limit}", 1000)
    with pytest.raises(UserError, match=words):
        corpus_of(write_jsonl(tmp_path / "rows.jsonl", rows), fraction)


def test_a_run_equals_one_on_the_split_files_on_any_layout_and_through_a_resume(tiny, rows, tmp_path):
    parts = [write_jsonl(tmp_path / "parts" / f"{start}.jsonl", rows[start:120:4]) for start in range(4)]
    held = write_jsonl(tmp_path / "held.jsonl", [{"text": text} for text in held_out(parts)])
    settings = base_settings(tiny, parts, data__eval_fraction=0.25, train__eval_at_start=True, train__eval_steps=1)
    settings["train.checkpoint.save_steps"] = 1
    lines = train(settings, tmp_path / "one")
    assert sum(column(lines[1:], "samples")) == 120 - len(held.read_text().splitlines())

    train(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "other", 2)
    resumed = train(settings, tmp_path / "other")
    assert_same_curve(resumed, lines, names=("step", "epoch", "eval_loss"))
    apart = train(base_settings(tiny, parts, data__eval_path=held, train__max_steps=0), tmp_path / "apart")
    assert apart[0]["eval_loss"] == pytest.approx(lines[0]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("form", ["chat", "completion", "tokens"])
def test_rows_that_share_a_prompt_are_on_one_side(form, tmp_path):
    def row(question, answer):
        if form == "tokens":
            return {"input_ids": [9, 100 + question, 300 + answer], "labels": [-100, -100, 300 + answer]}
        names = ("question", "answer") if form == "chat" else ("prompt", "completion")
        return dict(zip(names, (f"Is it {question}?", f" It is {answer}."), strict=True))

    rows = [row(question, answer) for question in range(100) for answer in range(4)]
    _, corpus = corpus_of(write_jsonl(tmp_path / "rows.jsonl", rows), 0.1)
    held = [rows.index(record.decode()) for record in corpus.eval_sets["held_out"].records()]
    assert 16 <= len(held) == 4 * len({number // 4 for number in held}) <= 80


def test_rows_that_a_checkpoint_has_trained_on_are_not_held_out(tiny, rows, tmp_path):
    settings = base_settings(tiny, write_jsonl(tmp_path / "a.jsonl", rows[:60]), train__checkpoint__save_steps=99)
    step = train(settings, tmp_path / "first")[-1]["step"]
    settings |= {"train.checkpoint.load_path": tmp_path / f"first/checkpoints/global_step_{step}"}
    settings |= {"train.checkpoint.reset_data": True, "train.checkpoint.output_dir": tmp_path / "next"}
    settings["data.eval_fraction"] = 0.2
    moved, other = write_jsonl(tmp_path / "b.jsonl", rows[:60]), write_jsonl(tmp_path / "c.jsonl", rows[60:120])
    for paths in ([moved], [settings["data.train_path"], other]):
        attempt(settings | {"data.train_path": paths}).assert_refused("data.eval_fraction 0.2", "may have trained on")
    assert "eval_loss" in train(settings | {"data.train_path": other}, tmp_path / "next")[-1]
