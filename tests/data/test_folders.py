"""A folder means what its writer meant: what `datasets` or pyarrow would read, or else it is refused."""

import json
import logging
import lzma
import random
import struct
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import yaml

from isotrain.common.errors import UserError
from isotrain.data import PairEncoder, TextEncoder
from support import SAMPLE, quick_only, real_data, write_jsonl
from support.data import corpus_of, samples_of, texts_of, write
from support.ranks import attempt
from support.reference import base_settings, open_corpus


def fill(folder, *paths):
    """Each file has one row, whose text is its path."""
    for path in paths:
        stem, _, kind = (folder / path).name.partition(".")
        write((folder / path).parent, kind, [{"text": path}], stem)
    return folder


def write_card(folder, data_files):
    header = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": data_files}]})
    (folder / "README.md").write_text(f"---\n{header}---\n")


def refusal(path, **more):
    with pytest.raises(UserError) as error:
        samples_of(path, **more)
    return str(error.value)


def random_folder(folder, rng):
    """Returns whether it is an ordinary one."""
    kind = rng.choice(["jsonl", "parquet", "json.gz", "csv"])
    splits = ["train", *rng.sample(["test", "validation"], rng.randint(0, 2))]
    layout = rng.choice(
        ["data/{split}-{n:05}-of-{of:05}", "{split}/part{n}", "{split}_{n}", "corpus-{split}-{n}", "en/{split}/{n}"]
    )
    if rng.random() < 0.2:
        splits, layout = ["train"], rng.choice(["part-{n}", "2024/{n}/latest", "shard-{n:05}-of-{of:05}"])
    for split in splits:
        count = rng.randint(1, 3)
        fill(folder, *(f"{layout.format(split=split, n=n, of=count)}.{kind}" for n in range(count)))
    if rng.random() < 0.4:
        glob = layout.replace("{n:05}", "*").replace("{of:05}", "*").replace("{n}", "*") + f".{kind}"
        write_card(
            folder, [{"split": split, "path": rng.choice(["", "./"]) + glob.format(split=split)} for split in splits]
        )
    fill(folder, *rng.sample([f".cache/old.{kind}", f"__MACOSX/copy.{kind}"], rng.randint(0, 2)))
    (folder / "LICENSE").write_text("Free.")
    strays = rng.sample(["extra", "data/held/more", "dev_notes", "old/train_0", "my_test/a"], rng.choice([0, 0, 1]))
    fill(folder, *(f"{stray}.{kind}" for stray in strays))
    return not strays


@pytest.mark.parametrize("seed", quick_only(range(12), among=range(120)))
def test_a_folder_gives_the_files_that_datasets_takes_or_is_refused(seed, tmp_path):
    is_ordinary = random_folder(tmp_path / "set", random.Random(seed))
    theirs = datasets.load_dataset(str(tmp_path / "set"), streaming=True)
    for split in theirs:
        try:
            ours = texts_of(tmp_path / "set", data__split=split)
        except UserError as error:
            assert not is_ordinary and "of no split" in str(error)
        else:
            assert sorted(ours) == sorted(row["text"] for row in theirs[split])


REAL_FILES = {
    "alpaca_en.json": {},
    "arc_easy.jsonl": {"data.text_keys": "query"},
    "c4_en_1000.jsonl": {},
    "dpo_mix_sharegpt_en.json": None,
    "glaive_toolcall_sharegpt_en.json": {},
    "gsm8k_test.jsonl": {},
    "gsm8k_test_save_to_disk": {},
    "gsm8k_test_verl_tool_agent.parquet": {"data.text_keys": "prompt", "data.train_on": "all"},
    "gsm8k_train_first2000.jsonl": {},
    "lambada_openai.jsonl": {"data.text_keys": ["context", "continuation"], "data.data_type": "prompt_completion"},
    "litbank_train.parquet": {},
    "litbank_validation.parquet": {},
    "no_robots_test_messages.jsonl": {},
    "orca_dpo_openai_format.jsonl": None,
    "piqa.jsonl": {"data.text_keys": "query"},
    "reasoning_tool_use_content_parts.jsonl": {},
    "stock_openai_toolcalls.jsonl": {},
    "ultrafeedback_16_implicit_prompt.jsonl": None,
}


def assert_written_back_alike(path, folder, settings, encoder=TextEncoder):
    def tokens(path):
        common = {"model.config_path": SAMPLE, "data.train_path": path, "data.max_seq_len": 100_000}
        _, corpus = open_corpus(common | settings, encoder)
        rows = corpus.encode(list(corpus.sources[0].records()), Counter())
        return [[(sample.ids.tobytes(), sample.labels.tobytes()) for sample in samples] for samples in rows]

    if path.is_dir():
        loaded = datasets.load_from_disk(path, keep_in_memory=True)
    else:
        builder = "parquet" if path.suffix == ".parquet" else "json"
        loaded = datasets.load_dataset(builder, data_files=str(path), split="train", cache_dir=folder / "cache")
    loaded.to_parquet(folder / "rows.parquet")
    loaded.to_json(folder / "rows.jsonl")
    loaded.save_to_disk(folder / "saved")
    expected = tokens(path)
    assert len(expected) == len(loaded) and sum(map(bool, expected)) > 0.9 * len(loaded)
    for name in ("rows.parquet", "rows.jsonl", "saved"):
        assert sum(ours != theirs for ours, theirs in zip(tokens(folder / name), expected, strict=True)) == 0, name


@pytest.mark.parametrize("name", quick_only(["stock_openai_toolcalls.jsonl"], among=REAL_FILES))
def test_a_real_file_gives_the_same_tokens_as_datasets_writes_it_back(name, tmp_path):
    settings = REAL_FILES[name]
    assert_written_back_alike(
        real_data(name), tmp_path, settings or {}, PairEncoder if settings is None else TextEncoder
    )


def test_chats_whose_contents_have_arrows_json_type(tmp_path):
    answers = [[{"type": "text", "text": "Yes."}], 'He said "no".\n', "Caf\u00e9", "12"]
    chats = [[{"role": "user", "content": "On?"}, {"role": "assistant", "content": answer}] for answer in answers]
    assert_written_back_alike(write_jsonl(tmp_path / "in.jsonl", [{"messages": x} for x in chats]), tmp_path, {})
    assert "arrow.json" in str(pq.read_schema(tmp_path / "rows.parquet").field("messages").type)


def test_a_readmes_globs_stay_in_their_folders_and_its_files_must_be_there(tmp_path):
    fill(tmp_path, "data/a.jsonl", "data/held/b.jsonl")
    write_card(tmp_path, [{"split": "train", "path": "data/*.jsonl"}, {"split": "test", "path": "data/held/*.jsonl"}])
    assert texts_of(tmp_path) == ["data/a.jsonl"]
    for missing in ("data/c.jsonl", "more/*.jsonl"):
        write_card(tmp_path, [{"split": "train", "path": ["data/a.jsonl", missing]}])
        assert f"lists {missing}, which is missing" in refusal(tmp_path)


def test_a_download_of_one_split_is_whole(tmp_path):
    write_card(fill(tmp_path, "data/train-0.jsonl"), [{"split": x, "path": f"data/{x}-*"} for x in ("train", "test")])
    assert texts_of(tmp_path) == ["data/train-0.jsonl"]
    assert "lists data/test-*, which is missing" in refusal(tmp_path, data__split="test")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["train-00000-of-00006.parquet", "train-00003-of-00006.parquet"], "2 of 6 shards, and train-00001-of-00006"),
        (["a-2-of-2.jsonl"], "a-1-of-2.jsonl is missing"),
        (["a-0-of-1.jsonl", "a-1-of-2.jsonl"], "from different writes"),
        (["a-0-of-1.jsonl", "a-0-of-2.jsonl", "a-1-of-2.jsonl"], "from different writes"),
        (["a-0-of-1-3fa2.parquet", "a-0-of-1-77b0.parquet"], "two copies"),
        (["a.jsonl", "a.jsonl.zst"], "two copies"),
        (["a.jsonl", "a.parquet"], "two copies"),
        (["a.jsonl", "a (1).jsonl"], "two copies"),
        (["train/a.jsonl", "old/train_0.jsonl"], "named in another way"),
        (["train.jsonl", "extra.jsonl"], "others of no split"),
    ],
)
def test_signs_of_a_missing_stale_or_doubled_shard(names, words, tmp_path):
    assert words in refusal(fill(tmp_path, *names))
    assert texts_of([tmp_path / name for name in names]) == names


def test_a_glob_chooses_shards_only_if_it_tells_their_numbers_apart(tmp_path):
    fill(tmp_path, *(f"train-0000{number}-of-00006.parquet" for number in (0, 1)))
    assert len(texts_of(tmp_path / "train-0000[01]-of-*")) == 2
    assert "2 of 6 shards" in refusal(tmp_path / "*.parquet")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("b.parquet", b"", "it is empty"),
        ("b.parquet.part", b"PAR1", "still being written"),
        ("urls.txt", b"https://example.org/a.parquet\n", "of unlike kinds"),
        ("_delta_log/00000000000000000000.json", b"{}", "Delta, Iceberg or Hudi"),
        ("metadata/v1.metadata.json", b"{}", "Delta, Iceberg or Hudi"),
        ("corpus_text_document.bin", b"\x05\x00", "Megatron"),
    ],
)
def test_what_else_lies_beside_the_data(name, content, words, tmp_path):
    (fill(tmp_path, "a.parquet") / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path)
    assert "Delta" not in words or words in refusal(tmp_path / "*.parquet")


def test_partitions_are_columns_as_pyarrow_reads_them(tmp_path):
    rows = [
        {"question": f"Is {n} even?", "answer": "Yes.", "label": n % 2 == 0, "split": split, "source": "maths_train"}
        for n, split in enumerate(["train"] * 6 + ["test"] * 4)
    ]
    names = ["split", "source", "label"]
    pyarrow.dataset.write_dataset(
        pa.Table.from_pylist(rows), tmp_path / "parts", format="parquet", partitioning=names, partitioning_flavor="hive"
    )
    assert texts_of(tmp_path / "parts") == texts_of(write(tmp_path, "parquet", rows[:6]))
    assert samples_of(tmp_path / "parts", data__split="test")[1] == {"bad_answer": 2}


def test_the_runs_own_folder_is_no_data(tiny, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"text": f"Ferry {number} sails."} for number in range(60)])
    settings = base_settings(tiny, tmp_path, train__checkpoint__output_dir=tmp_path / "output/run")
    settings |= {"train.checkpoint.save_steps": 1}
    assert attempt(settings | {"train.time_limit_minutes": 1e-9}).status == 0
    assert "Resuming" in (outcome := attempt(settings)).output and outcome.status == 0
    assert len(texts_of(tmp_path)) == len(texts_of(tmp_path / "**/*.jsonl")) == 60


def test_frames_of_pzstd_are_read(tmp_path):
    frames = [pa.compress(b'{"text": "%d."}\n' % number, "zstd", asbytes=True) for number in range(3)]
    (tmp_path / "a.jsonl.zst").write_bytes(b"".join(struct.pack("<III", 0x184D2A50, 4, len(x)) + x for x in frames))
    assert texts_of(tmp_path / "a.jsonl.zst") == ["0.", "1.", "2."]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl.lz4", b"\x04\x22\x4d\x18" + random.Random(0).randbytes(2000), "is binary"),
        ("a.jsonl", random.Random(0).randbytes(200_000), "is binary"),
        ("a.jsonl", lzma.compress(b'{"text": "a"}'), "archive"),
        ("a.jsonl", b"<html>\n<body>Not found</body>\n</html>\n", "not JSON"),
        ("a_text_document.bin", np.arange(900, dtype=np.uint16).tobytes(), "Megatron"),
        ("a_text_document.idx", b"MMIDIDX\x00\x00", "Megatron"),
        ("a.npy", b"\x93NUMPY\x01\x00", "NumPy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_opened_is_never_a_broken_row(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert words in refusal([tmp_path / name, fill(tmp_path, "b.jsonl") / "b.jsonl"], data__skip_bad_rows=True)


def test_files_that_are_passed_over_are_named(tmp_path, caplog):
    for name in ("one.md", "two.md", "README.md", "three.txt"):
        (tmp_path / name).write_text(name)
    with caplog.at_level(logging.WARNING):
        assert texts_of(tmp_path) == ["three.txt"]
    assert "2 file(s)" in caplog.text and "one.md, two.md" in caplog.text


def test_veomnis_ways_to_name_several_sources(tmp_path):
    paths = [str(fill(tmp_path, name) / name) for name in ("a.jsonl", "b.jsonl", "c,d.jsonl")]
    assert texts_of(",".join(paths[:2])) == ["a.jsonl", "b.jsonl"] and texts_of(paths[2]) == ["c,d.jsonl"]

    listing = {
        "sources": paths[:2],
        "names": ["a", "b"],
        "schedule": [{"schedule_type": "const", "weights": [0.8, 0.2]}],
    }
    (tmp_path / "MIX.YML").write_text(yaml.safe_dump(listing | {"level": "token"}))
    data = corpus_of(tmp_path / "MIX.YML")[0].data
    assert (data.train_path, data.weights, data.weights_by) == (paths[:2], [0.8, 0.2], "tokens")
    for change in ({"schedule": listing["schedule"] * 2}, {"sources": paths}, {"sources": None}):
        (tmp_path / "mix.yaml").write_text(json.dumps(listing | change))
        assert "must list VeOmni's sources" in refusal(tmp_path / "mix.yaml")
