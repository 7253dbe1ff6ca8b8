"""Large data gives the first release's batches where that is promised. The release is run from git's history."""

import gzip
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT, assert_same_curve, column, flags, metrics, real_data, write_jsonl
from support.ranks import attempt, command, train
from support.reference import base_settings
from support.releases import unpack_release

pytestmark = pytest.mark.e2e
RELEASE = "6ee7c9f"
NOTICE = "batches differ"


@pytest.fixture(scope="module")
def train_as_released(tmp_path_factory):
    site = unpack_release(RELEASE, tmp_path_factory.mktemp("release"))

    def run(settings, folder, *recipe):
        arguments = [*recipe, *flags(settings | {"train.checkpoint.output_dir": folder})]
        script = site / "isotrain" / "tasks" / "train_text.py"
        outcome = command([sys.executable, script, *arguments], cwd=site, PYTHONPATH=str(site))
        assert outcome.status == 0, outcome.output
        assert "order" not in (folder / "config.yaml").read_text().split("data:")[1].split("\ntrain:")[0]
        return metrics(folder)

    return run


def shuffled_texts(shard, copies):
    texts = [json.loads(line)["text"] for line in real_data("c4_en_1000.jsonl").read_bytes().splitlines()] * copies
    random.Random(shard).shuffle(texts)
    return texts


def test_a_checkpoint_on_large_gzip_shards_resumes_with_its_batches(train_as_released, tiny, tmp_path):
    (tmp_path / "data").mkdir()
    for shard in range(12):  # 330 MB of text, which is five windows
        lines = "".join(json.dumps({"text": text}) + "\n" for text in shuffled_texts(shard, 12))
        (tmp_path / "data" / f"{shard}.json.gz").write_bytes(gzip.compress(lines.encode(), 1))
    settings = base_settings(
        tiny,
        tmp_path / "data",
        data__max_seq_len=512,
        train__global_batch_size=12,
        train__max_steps=40,
        train__checkpoint__save_steps=20,
    )
    expected = train_as_released(settings, tmp_path / "released")
    saved = {"train.checkpoint.load_path": tmp_path / "released" / "checkpoints" / "global_step_20"}
    resumed = train(settings | saved, tmp_path / "resumed", 2)
    assert_same_curve(resumed[-20:], expected[20:], names=("step", "tokens", "epoch", "lr", "loss"))

    assert_same_curve(train(settings | {"data.order": 1}, tmp_path / "first"), expected, names=("tokens", "loss"))
    outcome = attempt(settings | {"train.checkpoint.output_dir": tmp_path / "second"})
    assert NOTICE in outcome.output and column(metrics(tmp_path / "second"), "tokens") != column(expected, "tokens")


def test_the_qwen3_recipe_on_large_parquet_shards_starts_with_its_batches(train_as_released, tiny, tmp_path):
    (tmp_path / "data").mkdir()
    for shard in range(6):
        chats = [
            [{"role": "user", "content": text[:200]}, {"role": "assistant", "content": text[200:]}]
            for text in shuffled_texts(shard, 40)
        ]
        pq.write_table(pa.table({"messages": chats}), tmp_path / "data" / f"{shard}.parquet", row_group_size=500)
    recipe = ROOT / "configs" / "text" / "qwen3.yaml"
    settings = {"model.model_path": tiny, "data.train_path": tmp_path / "data", "train.max_steps": 12}
    settings["train.precision"] = "fp32"
    expected = train_as_released(settings, tmp_path / "released", "isotrain/configs/text/qwen3.yaml")
    outcome = attempt(settings | {"train.checkpoint.output_dir": tmp_path / "now"}, 2, recipe=[str(recipe)])
    assert outcome.status == 0 and NOTICE not in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path / "now"), expected, names=("tokens", "epoch", "lr", "loss"))


def test_a_checkpoint_on_rows_that_new_runs_drop_resumes_with_its_batches(train_as_released, tiny, tmp_path):
    rows = []
    for number in range(600):
        question = [f"Is ferry {number} on?", ""][number % 7 == 0]
        answer = [f"Yes, at {number}.", "", None, "No."][number % 4]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "label": number % 5 > 0, "weight": int(number % 11 > 0)})
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    settings = base_settings(tiny, data, train__max_steps=12, train__checkpoint__save_steps=6)
    expected = train_as_released(settings, tmp_path / "released")
    saved = {"train.checkpoint.load_path": tmp_path / "released" / "checkpoints" / "global_step_6"}
    outcome = attempt(settings | saved | {"train.checkpoint.output_dir": tmp_path / "resumed"}, 2)
    assert outcome.status == 0 and "kept as in the first release" in outcome.output, outcome.output
    assert_same_curve(metrics(tmp_path / "resumed")[-6:], expected[6:], names=("step", "tokens", "epoch", "loss"))
