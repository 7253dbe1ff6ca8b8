"""Reading data as training does, and writing it in every container."""

import csv
import gzip
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from support import SAMPLE, write_jsonl
from support.reference import open_corpus


def corpus_of(path, **more):
    settings = {"model.config_path": SAMPLE, "data.train_path": path}
    return open_corpus(settings | {key.replace("__", "."): value for key, value in more.items()})


def samples_of(path, **more):
    """The samples in file order, the counts of what happened to rows, and the tokenizer."""
    _, corpus = corpus_of(path, **more)
    counts = Counter()
    records = [record for source in corpus.sources for record in source.records()]
    return [sample for samples in corpus.encode(records, counts) for sample in samples], +counts, corpus.tokenizer


def texts_of(path, **more):
    samples, _, tokenizer = samples_of(path, **more)
    return [tokenizer.decode(sample.ids).removesuffix("<|endoftext|>") for sample in samples]


def learned(sample, tokenizer):
    """The text of each stretch of targets."""
    stretches, before = [], -100
    for label in sample.labels[1:].tolist():
        if label != -100:
            stretches += [[]] if before == -100 else []
            stretches[-1].append(label)
        before = label
    return [tokenizer.decode(ids) for ids in stretches]


def _table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def _write_arrow(path, rows, new):
    table = _table(rows)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


def _write_csv(path, rows, delimiter):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list({name: 0 for row in rows for name in row}), delimiter=delimiter)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)


def _lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CONTAINERS = {
    "jsonl": write_jsonl,
    "parquet": lambda path, rows: pq.write_table(_table(rows), path, row_group_size=3),
    "stream.arrow": lambda path, rows: _write_arrow(path, rows, pa.ipc.new_stream),
    "file.arrow": lambda path, rows: _write_arrow(path, rows, pa.ipc.new_file),
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "json.gz": lambda path, rows: path.write_bytes(gzip.compress(_lines(rows).encode())),
    "jsonl.zst": lambda path, rows: path.write_bytes(pa.compress(_lines(rows).encode(), "zstd", asbytes=True)),
    "utf16.jsonl": lambda path, rows: path.write_bytes(_lines(rows).replace("\n", "\r\n").encode("utf-16")),
    "csv": lambda path, rows: _write_csv(path, rows, ","),
    "tsv": lambda path, rows: _write_csv(path, rows, "\t"),
}


def write(folder, container, rows, stem="rows"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}.{container}"
    CONTAINERS[container](path, rows)
    return path
