import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain.common.errors import UserError
from isotrain.data.files import manifest
from isotrain.data.options import columnar, sequential
from support import write_jsonl
from support.data import CONTAINERS, corpus_of, samples_of, texts_of, write

TEXTS = [
    "plain",
    'a "quote", a comma; and\ta tab',
    "two\nlines",
    "caf\u00e9 \u2028 \U0001f600",
    "[not json",
    "007",
    "z",
]
ROWS = [{"text": text, "id": str(number)} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def refusal(path, **more):
    with pytest.raises(UserError) as error:
        samples_of(path, **more)
    return str(error.value)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_rows(container, tmp_path):
    assert texts_of(write(tmp_path, container, ROWS)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl", LINES.rstrip().encode()),
        ("a.jsonl", LINES.replace("\n", "\r").encode()),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff").encode() + b"\x1a"),
        ("a.jsonl", LINES.encode("utf-32")),
        ("a.jsonl", ("\ufeff" + LINES).encode("utf-16-be")),
        ("a.jsonl", json.dumps(ROWS).encode()),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        ("a.jsonl.gz", gzip.compress(LINES[:50].encode()) + gzip.compress(LINES[50:].encode())),
        ("no-extension", LINES.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_as_editors_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert texts_of(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid;Text\r\n1;"a;b"\r\n;\r\n2;"c\r\nd"\r\n',
        'sep=;\nid;text\n1;"a;b"\n2;"c\nd"',
        'My export,\n\nid, text \n1, a;b\n2, "c\nd"\n',
        'id,text,,\n1,a;b,,\nid,text,,\n2,"c\nd"\n',
    ],
)
def test_csv_as_spreadsheets_save_it(content, tmp_path):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert texts_of(tmp_path / "a.csv") == ["a;b", "c\nd"]


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])]
)
def test_plain_text(unit, texts, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\n b\r\n\r\n\r\nc\r\n")
    assert texts_of(tmp_path / "a.txt", data__text_unit=unit) == texts


@pytest.mark.parametrize("size", [1, 7, 30, 31, 100])
def test_each_line_belongs_to_one_chunk_and_a_row_may_span_buffers(size, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "LINE_CHUNK_BYTES", size)
    assert texts_of(write(tmp_path, "jsonl", ROWS)) == TEXTS
    path = write(tmp_path, "json", [row | {"n": -1.5e10, "b": False} for row in ROWS])
    monkeypatch.setattr(sequential, "HEAD_BYTES", size)
    assert texts_of(path) == TEXTS


def test_a_large_arrow_stream_is_cut_into_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_SMALL_STREAM", 0)
    path = write(tmp_path, "stream.arrow", ROWS)
    assert len(corpus_of(path)[1].sources[0].sizes) == 3
    assert texts_of(path) == TEXTS
    assert "row 8:" in refusal(write(tmp_path, "stream.arrow", [*ROWS, {"id": "x"}]))


def test_shards_whose_schemas_differ(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "extra": [[1]]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"extra": ["x"], "text": pa.array(["b"], pa.large_string())}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"content": pa.array(["c"]).dictionary_encode()}), tmp_path / "2.parquet")
    write_jsonl(tmp_path / "3.jsonl", [{"text": "d"}])
    (tmp_path / "4.jsonl").touch()
    assert texts_of(tmp_path) == texts_of(tmp_path / "*") == ["a", "b", "c", "d"]
    pq.write_table(pa.table({"body": ["e"]}), tmp_path / "5.parquet")
    with pytest.raises(UserError, match=r"5.parquet: the columns found \(body\).*messages.*data.text_keys"):
        corpus_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', "line 2: the row's text is null"),
        ("a.jsonl", b'{"text": "caf\xe9"}\n', "line 1: the text is not valid UTF-8"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "half a character"),
        ("a.jsonl", LINES.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.jsonl", b'{"text": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 64"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested more than 64"),
        ("a.json", b'[{"text": ' + b"[" * 100_000, "nested more than 64"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}\n]', "line 3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "the file ends early"),
        ("a.jsonl", b"\n\n", "holds no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
        ("a.parquet", b"PAR1 and no more", "damaged or cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: the row has 3 values"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "two columns named text"),
        ("a.csv", b"id,body\n1,a\n", "the columns found (id, body)"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl", b'{"input_ids": [1, 512]}', "token id 512 is outside"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2]}', "labels has 1 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_cause(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path / name)


@pytest.mark.parametrize("container", ["jsonl", "json", "parquet", "csv"])
def test_a_huge_row_is_refused(container, tmp_path):
    assert "larger than 32 MiB" in refusal(write(tmp_path, container, [{"text": "a"}, {"text": "a" * (33 << 20)}]))


def test_data_in_no_known_format_is_refused_when_it_is_opened(tmp_path):
    good, unknown = write(tmp_path, "jsonl", ROWS), write(tmp_path, "jsonl", [{"body": "a"}] * 2, "unknown")
    for path, more in [(unknown, {}), (good, {"data__eval_path": unknown})]:
        with pytest.raises(UserError, match=r"unknown.jsonl, line 1: the columns found \(body\)"):
            corpus_of(path, **more)


def test_broken_rows_can_be_skipped_and_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{oops\n{"text": ["b"]}\n{"text": ""}\n{"text": "c"}\n')
    samples, counts, _ = samples_of(tmp_path / "a.jsonl", data__skip_bad_rows=True)
    assert (len(samples), counts) == (2, {"broken": 2, "empty": 1})


def test_folders_saved_by_datasets(tmp_path):
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "left in a cache file"})
    assert texts_of(tmp_path) == ["train"]
    assert texts_of(tmp_path, data__split="test") == texts_of(tmp_path / "test") == ["test"]
    assert "has no split dev. It has: test, train" in refusal(tmp_path, data__split="dev")
    (held_out,) = corpus_of(tmp_path, data__eval_path=tmp_path)[1].eval_sets.values()
    assert "/test/" in held_out.chunk(0).container.file.url


def test_a_hub_data_sets_subsets_and_splits(tmp_path):
    card = "---\nconfigs:\n"
    for subset in ("en", "en.noclean"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "validation"):
            card += f"  - split: {split}\n    path: {subset}/c4-{split}.*.json.gz\n"
            write(tmp_path / subset, "json.gz", [{"text": f"{subset} {split}"}], f"c4-{split}.00000-of-00001")
    (tmp_path / "README.md").write_text(card + "---\n# C4\n")
    assert texts_of(tmp_path, data__subset="en") == texts_of(tmp_path / "en") == ["en train"]
    assert texts_of(tmp_path, data__subset="en.noclean", data__split="validation") == ["en.noclean validation"]
    assert "set data.subset to one of en, en.noclean" in refusal(tmp_path)
    assert "set data.subset to one of" in refusal(tmp_path, data__subset="de")


def test_splits_are_never_mixed_unasked(tmp_path):
    for name in ("train_sft-00000-of-00001", "test_sft-00000-of-00001"):
        write(tmp_path / "hub", "parquet", [{"text": name[:4]}], name)
    assert "It has: test_sft, train_sft" in refusal(tmp_path / "hub")
    assert texts_of(tmp_path / "hub" / "*.parquet", data__split="train_sft") == ["trai"]
    files = [write(tmp_path / "own", "jsonl", [{"text": name}], name) for name in ("data", "test")]
    assert "others of no split" in refusal(tmp_path / "own")
    assert texts_of(files) == ["data", "test"]
    assert "It has: none" in refusal(tmp_path / "own" / "d*", data__split="test")
    assert "listed twice" in refusal([files[0], files[0]])
    assert "no files at" in refusal(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("training_data_train", "training_data_test"),
        ("train_test_split/train", "train_test_split/test"),
        ("train/test_cases", "test/test_cases"),
        ("train", "evaluation"),
        ("train", "held-out"),
        ("trainset", "testset"),
    ],
)
def test_a_held_out_file_is_told_by_its_name(trained, held_out, tmp_path):
    for name in (trained, held_out):
        write((tmp_path / name).parent, "jsonl", [{"text": name}], (tmp_path / name).name)
    assert texts_of(tmp_path) == [trained]


def test_a_row_that_spells_a_columns_name_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("id,type,body\n1,text,One\n2,text,Two\n")
    assert "columns found (id, type, body)" in refusal(tmp_path / "a.csv")


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    def fingerprint(folder, rows):
        return corpus_of(write(tmp_path / folder, "jsonl", rows, folder))[1].fingerprints()

    assert fingerprint("a", ROWS) == fingerprint("b", ROWS) != fingerprint("c", ROWS[::-1])
