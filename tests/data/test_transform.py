"""`data.transform` gives the run that a file of its results would."""

import random
import re

import pyarrow as pa
import pyarrow.dataset
import pytest

from isotrain.common.errors import UserError
from isotrain.tasks import cli
from support import SAMPLE, assert_same_curve, column, e2e, flags, metrics, write_jsonl
from support.data import CONTAINERS, corpus_of, samples_of, texts_of, write
from support.models import save_tiny_model
from support.ranks import attempt, train
from support.reference import base_settings
from support.rl import RATE_0, completions, function, rl_settings
from support.streams import documents, flat, run

CODE = """
def chat(row):
    if int(row["Stars"]) % 3:
        asked = {"role": "user", "content": row.pop("Title")}
        return {"messages": [asked, {"role": "assistant", "content": row["body"]}]}

def pair(row):
    if int(row["Stars"]) % 3:
        return {"prompt": row["Title"], "chosen": row["body"], "rejected": " No."}

def prompt(row):
    if int(row["Stars"]) % 3:
        return {"prompt": row["Title"], "level": row["Stars"]}

def rare(row):
    return chat(row) if row["Stars"] % 3000 == 2999 else None

def kept(row):
    return row if row["keep"] else None

def shout(row):
    row["text"] += "!"
    return row

def nothing(row):
    return None

def raises(row):
    return {"text": str(1 / (int(row["Stars"]) - 70))}

def text(row):
    return row["body"]
"""
FUNCTIONS = {}
exec(CODE, FUNCTIONS)


def reviews(count):
    return [{"Title": f"Ferry {n}?", "body": f" It sails at {n}.", "Stars": n} for n in range(count)]


def results(name, rows):
    return [result for row in rows if (result := FUNCTIONS[name](dict(row)))]


def tokens(samples):
    return [(sample.ids.tolist(), sample.labels.tolist()) for sample in samples]


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_kind_of_file_gives_it_all_columns(container, code, tmp_path):
    rows = [row | {"text": "A column that would be read alone."} for row in reviews(12)]
    expected, _, _ = samples_of(write_jsonl(tmp_path / "done.jsonl", results("chat", rows)))
    for given in (rows, reviews(12)):
        samples, counts, _ = samples_of(write(tmp_path, container, given), data__transform=f"{code}:chat")
        assert tokens(samples) == tokens(expected) and counts == {"filtered": 4}


@pytest.mark.parametrize("title", ["", "\n", "My export;;\n;;\n", "sep=;\n"])
def test_a_table_needs_no_known_column(title, code, tmp_path):
    (tmp_path / "a.csv").write_text(f"{title}Title; body ;Stars;\nOn, then?;Yes.;1;\n")
    (text,) = texts_of(tmp_path / "a.csv", data__transform=f"{code}:chat")
    assert "On, then?" in text and "Yes." in text


def test_it_sees_partition_columns(code, tmp_path):
    table = pa.table({"text": ["a", "b", "c"], "keep": [1, 0, 1]})
    pyarrow.dataset.write_dataset(
        table, tmp_path / "set", format="parquet", partitioning=["keep"], partitioning_flavor="hive"
    )
    assert texts_of(tmp_path / "set", data__transform=f"{code}:kept") == ["a", "c"]


@pytest.mark.parametrize("unit", ["line", "paragraph"])
def test_it_may_change_a_row_in_place_in_every_epoch(unit, code, tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\n")
    settings = {"data__text_unit": unit, "data__transform": f"{code}:shout", "data__packing": False}
    steps = run(*corpus_of(tmp_path / "a.txt", train__num_train_epochs=3, **settings))
    assert texts_of(tmp_path / "a.txt", **settings) == ["a!", "b!"] and len(set(flat(steps))) == 2


@pytest.mark.parametrize("container", ["jsonl", "parquet", "csv"])
def test_a_fault_names_the_row_and_is_never_skipped(container, code, tmp_path):
    path = write(tmp_path, container, reviews(80))
    for name, message in [
        ("raises", r"(line|row) 7[12]: data.transform raised ZeroDivisionError.*mine.py, line \d+.*Stars"),
        ("text", r"(line|row) [12]: data.transform returned ' ?It sails at 0.'"),
        ("nothing", r"data.transform keeps no row of"),
    ]:
        with pytest.raises(UserError, match=message) as error:
            samples_of(path, data__transform=f"{code}:{name}", data__skip_bad_rows=True)
        assert path.name in str(error.value)


def test_start_up_finds_the_format_of_one_row_in_thousands(code, tmp_path, capsys):
    path = write(tmp_path, "jsonl", reviews(9000))
    settings = {"model.config_path": SAMPLE, "data.train_path": path, "data.transform": f"{code}:rare"}
    assert cli.main(["inspect", *flags(settings)]) == 0
    output = capsys.readouterr().out
    assert re.search(r"samples +3\n", output) and "8,997 rows dropped by data.transform, of 9,000" in output
    assert "line 3000" in output and "<|im_start|>assistant" in output


def test_start_up_finds_rows_that_only_a_few_files_keep(code, tmp_path):
    for number in range(70):
        write(tmp_path / "set", "jsonl", [{"text": str(number), "keep": number == 34}], f"part{number:02}")
    assert texts_of(tmp_path / "set", data__transform=f"{code}:kept") == ["34"]


def sparse(path, numbers, one_in):
    rows = documents(numbers, random.Random(0))
    return write_jsonl(path, [row | {"keep": at % one_in == 0} for at, row in enumerate(rows)])


def test_drops_do_not_run_the_schedule_ahead_on_any_ranks_or_after_a_resume(code, tmp_path):
    path = sparse(tmp_path / "rows.jsonl", range(8000), 50)
    settings = {"data__max_seq_len": 32, "train__global_batch_size": 4, "train__num_train_epochs": 1}
    config, corpus = corpus_of(path, data__transform=f"{code}:kept", **settings)
    steps = run(config, corpus)
    assert sorted(flat(steps)) == list(range(0, 8000, 50))
    shares = [progress for _, progress, _ in steps]
    for count in range(1, len(steps)):
        assert sum(shares[:count]) / sum(shares) == pytest.approx(len(flat(steps[:count])) / 160, abs=0.08)
    assert run(config, corpus, ranks=3) == steps and run(config, corpus, 2, steps[5][2]) == steps[6:]


def test_a_mix_by_tokens_gives_a_filtered_source_its_share(code, tmp_path):
    paths = [sparse(tmp_path / "a.jsonl", range(500), 1), sparse(tmp_path / "b.jsonl", range(1000, 7000), 1500)]
    settings = {"data__weights": [9, 1], "data__weights_by": "tokens", "data__max_seq_len": 64}
    config, corpus = corpus_of(paths, data__transform=f"{code}:kept", train__global_batch_size=1, **settings)
    lengths = {}
    for numbers in (range(500), range(1000, 7000)):
        lengths |= {
            n: len(row["input_ids"]) for n, row in zip(numbers, documents(numbers, random.Random(0)), strict=True)
        }
    names = flat(run(config, corpus, limit=30))
    assert sum(lengths[n] for n in names if n >= 1000) / sum(map(lengths.get, names)) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("limit", [e2e({"train.max_steps": 3}), {"train.num_train_epochs": 3}])
def test_fewer_rows_than_a_batch_has_are_enough_to_train(limit, code, tiny, tmp_path):
    settings = base_settings(tiny, write(tmp_path, "jsonl", reviews(6000)), data__transform=f"{code}:rare")
    outcome = attempt(settings | limit | {"train.checkpoint.output_dir": tmp_path / "run"})
    assert outcome.status == 0 and "5,998 rows dropped by data.transform" in outcome.output, outcome.output
    samples = column(metrics(tmp_path / "run"), "samples")
    assert all(samples) and (len(samples) == 3 if "train.max_steps" in limit else sum(samples) == 6)


@pytest.mark.parametrize(("task", "name"), [e2e("text", "chat"), ("dpo", "pair")])
def test_training_evaluation_and_the_hold_out_see_its_results(task, name, code, tiny, tmp_path):
    """One step holds all rows, so their order makes no difference."""

    def lines(container, trained, evaluated, ranks, **more):
        folder = tmp_path / container
        settings = base_settings(tiny, write(folder, container, trained), train__global_batch_size=32, **more)
        settings |= {"data.eval_path": write(folder, container, evaluated, "eval"), "data.eval_fraction": 0.3}
        return train(settings | {"data.packing": False, "train.num_train_epochs": 1}, folder / "run", ranks, task=task)

    trained, evaluated = reviews(36)[:30], reviews(36)[30:]
    ours = lines("parquet", trained, evaluated, 2, data__transform=f"{code}:{name}")
    theirs = lines("jsonl", results(name, trained), results(name, evaluated), 1)
    assert_same_curve(ours[-1:], theirs[-1:], names=("loss", "samples", "eval_loss/eval", "eval_loss/held_out"))


def test_rewards_get_the_transformed_columns(code, tmp_path):
    settings = rl_settings(save_tiny_model(tmp_path / "policy"), tmp_path) | RATE_0
    settings |= {"data.train_path": write(tmp_path, "parquet", reviews(3)), "data.transform": f"{code}:prompt"}
    train(settings | {"rl.rewards": [function("witness")]}, tmp_path / "run", task="rl")
    logged = completions(tmp_path / "run")
    assert set(column(logged, "prompt")) == {"Ferry 1?", "Ferry 2?"}
    assert logged[0]["columns"] == ["completion_ids", "level"]


def test_a_resume_notices_other_code_and_another_function(code, tiny, tmp_path):
    settings = base_settings(tiny, write(tmp_path, "parquet", reviews(90)), data__transform=f"{code}:chat")
    settings |= {"train.checkpoint.save_steps": 1}
    train(settings | {"train.max_steps": 1}, tmp_path / "run")
    assert len(train(settings | {"train.max_steps": 2}, tmp_path / "run")) == 2

    longer = settings | {"train.max_steps": 3, "train.checkpoint.output_dir": tmp_path / "run"}
    attempt(longer | {"data.transform": f"{code}:prompt", "data.text_keys": "prompt"}).assert_refused("data.transform")
    code.write_text(CODE.replace('row["body"]}]', 'row["body"].upper()}]'))
    attempt(longer).assert_refused("mine.py")


def test_waiting_rows_that_it_now_changes_are_noticed(code, tmp_path):
    path = write(tmp_path, "jsonl", reviews(90))
    state = run(*corpus_of(path, data__transform=f"{code}:chat", data__max_seq_len=64), limit=1)[0][2]
    (edited := tmp_path / "edited.py").write_text(CODE.replace("% 3:", "% 2:"))
    with pytest.raises(UserError, match=r"transformed or tokenised in another way.*reset_data"):
        run(*corpus_of(path, data__transform=f"{edited}:chat", data__max_seq_len=64), state=state, limit=1)
