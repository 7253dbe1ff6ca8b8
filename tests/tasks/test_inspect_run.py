"""`isotrain inspect RUN --step N` shows what the run really trained on, and where each sample came from."""

import gzip
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from isotrain.tasks import cli
from support import SAMPLE, column, metrics, quick_only, write_jsonl
from support.ranks import train
from support.recording import learn
from support.reference import base_settings

CHATS = [json.loads(line)["messages"] for line in (SAMPLE / "train.jsonl").read_text().splitlines()]
TEXTS = [f"{question['content']} {answer['content']}" for question, answer in CHATS]


def step_of(capsys, run, step, *more):
    assert cli.main(["inspect", str(run), "--step", str(step), "--json", *more]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def refusal(capsys, run, step):
    assert cli.main(["inspect", str(run), "--step", str(step)]) == 2
    return capsys.readouterr().err


def write_each_kind(folder):
    """Returns each file's texts, by their row's number."""
    folder.mkdir()
    texts = {
        name: TEXTS[at::6][:12]
        for at, name in enumerate(["a.jsonl", "b.json", "c.csv", "d.parquet", "e.jsonl.gz", "f.arrow"])
    }
    rows = {name[0]: [{"text": text} for text in of_file] for name, of_file in texts.items()}
    write_jsonl(folder / "a.jsonl", rows["a"])
    (folder / "b.json").write_text(json.dumps(rows["b"]))
    (folder / "c.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in texts["c.csv"]))
    pq.write_table(pa.Table.from_pylist(rows["d"]), folder / "d.parquet", row_group_size=5)
    (folder / "e.jsonl.gz").write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows["e"]).encode()))
    with pa.ipc.new_file(str(folder / "f.arrow"), pa.schema({"text": pa.string()})) as writer:
        writer.write_table(pa.Table.from_pylist(rows["f"]), max_chunksize=5)
    return {str(folder / name): dict(enumerate(of_file, 1)) for name, of_file in texts.items()}


def test_every_step_is_found_again_with_its_files_and_rows(tiny, tmp_path, capsys):
    files, run = write_each_kind(tmp_path / "data"), tmp_path / "run"
    settings = base_settings(tiny, list(files), train__num_train_epochs=2, data__max_seq_len=128)
    learned = learn(settings | {"train.checkpoint.save_steps": 2, "train.checkpoint.keep_last": 2}, run)
    for path in run.glob("checkpoints/*/*.safetensors"):  # no tensor is read
        path.unlink()

    found = [sample for line in metrics(run) for sample in step_of(capsys, run, line["step"])]
    assert list(map(tuple, column(found, "input_ids"))) == learned and len(learned) == 2 * 72
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    for sample in found:
        assert tokenizer.decode(sample["labels"][1:-1]) in files[sample["file"]][sample["row"]]
        assert tokenizer.decode(sample["input_ids"][:-1]) == files[sample["file"]][sample["row"]]

    assert f"Its last is {len(metrics(run))}" in refusal(capsys, run, len(metrics(run)) + 1)
    assert "run's folder" in refusal(capsys, tmp_path, 1)
    (tmp_path / "data/a.jsonl").write_text((tmp_path / "data/a.jsonl").read_text().replace("the", "The", 1))
    assert "the files of data.train_path" in refusal(capsys, run, 1)


def test_the_junk_row_behind_a_spike_comes_first(tiny, tmp_path, capsys):
    rng = random.Random(0)
    rows = [{"text": rng.choice(TEXTS)} for _ in range(900)]
    rows[750] = {"text": "".join(rng.choices("QXZ#%&\x1b~^", k=120))}
    data = write_jsonl(tmp_path / "text.jsonl", rows)
    settings = base_settings(tiny, data, data__shuffle=False, data__max_seq_len=128, train__optimizer__lr=2e-2)
    lines = train(settings | {"train.checkpoint.save_steps": 20}, tmp_path / "run", 2)
    spike = max(lines[20:], key=lambda line: line["loss"])["step"]
    assert cli.main(["inspect", str(tmp_path / "run"), "--step", str(spike)]) == 0
    text = capsys.readouterr().out
    assert text.split("--- ")[1].startswith(f"{data}, row 751:") and text.count("--- ") > 5 and "\x1b" not in text


def test_it_starts_from_the_nearest_checkpoint_and_follows_an_anneal(tiny, tmp_path, capsys):
    paths = [write_jsonl(tmp_path / f"{at}.jsonl", [{"text": text} for text in TEXTS[at::2]]) for at in (0, 1)]
    settings = base_settings(tiny, paths[0], train__max_steps=3, train__checkpoint__save_steps=3)
    train(settings, tmp_path / "stable")
    start = tmp_path / "stable/checkpoints/global_step_3"
    settings |= {"data.train_path": paths, "data.weights": [1, 2], "train.max_steps": 8}
    settings |= {"train.checkpoint.load_path": start, "train.checkpoint.reset_data": True}
    run = tmp_path / "anneal"
    learned = learn(settings, run)
    assert [tuple(x["input_ids"]) for step in range(4, 9) for x in step_of(capsys, run, step)] == learned

    last = step_of(capsys, run, 8)
    shutil.rmtree(start)
    moved = paths[1].rename(tmp_path / "moved.jsonl")
    assert column(step_of(capsys, run, 8, f"--data.train_path=[{paths[0]},{moved}]"), "row") == column(last, "row")
    assert "is not a checkpoint" in refusal(capsys, run, 5) and "no step 2" in refusal(capsys, run, 2)


def test_other_rows_of_the_same_lengths_are_never_shown(tiny, tmp_path, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [number] * 64} for number in range(3, 43)])
    for name, shift in [("before", 1), ("after", 2)]:
        code = f"def shift(row):\n    return {{'input_ids': [x + {shift} for x in row['input_ids']]}}\n"
        (tmp_path / f"{name}.py").write_text(code)
    shutil.copy(tmp_path / "before.py", tmp_path / "code.py")
    train(base_settings(tiny, data, train__max_steps=2, data__transform=f"{tmp_path}/code.py:shift"), tmp_path / "run")
    shutil.copy(tmp_path / "after.py", tmp_path / "code.py")
    assert "read by other code" in refusal(capsys, tmp_path / "run", 2)


@pytest.mark.parametrize("case", quick_only(["dpo"], ["dpo", "reward", "grpo", "distill"]))
def test_other_tasks(case, tmp_path, capsys):
    task = {"grpo": "rl"}.get(case, case)
    lines = train({"train.max_steps": 2}, tmp_path, task=task, recipe=[f"tests/regression/cases/{case}.yaml"])
    found, tokenizer = step_of(capsys, tmp_path, 2), AutoTokenizer.from_pretrained(SAMPLE)
    assert len(found) == lines[1]["samples"] * (2 if task in ("dpo", "reward") else 1)
    for sample in found:
        with open(sample["file"]) as file:
            row = file.readlines()[sample["row"] - 1]
        assert tokenizer.decode(sample["input_ids"]).partition("user\n")[2].partition("<|im_end|>")[0] in row
