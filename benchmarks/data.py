"""The data path: its rate beside the tokenizer's own, how full rows are, and start-up and resume on large files.

python benchmarks/data.py c4_en_1000.jsonl no_robots_test_messages.jsonl
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.batch import collate
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import Prefetcher
from isotrain.data.encoder import TextEncoder
from isotrain.data.order import Place
from isotrain.data.stream import Cursor, Stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANES, LENGTH = 8, 2048


def open_data(path: Path, *overrides: str) -> tuple[Config, Corpus]:
    config = load_config(Config, [f"model.model_path={MODEL}", f"data.train_path={path}", *overrides])
    return config, Corpus(config, TextEncoder)


def one_pass(config: Config, corpus: Corpus) -> list[list[int]]:
    """The lengths of each step's rows, produced as training produces them."""
    stream, lengths = Stream(corpus, config.train, range(config.train.global_batch_size)), []
    with closing(Prefetcher((step, [collate([row]) for row in step.rows]) for step in stream)) as steps:
        for step, _ in steps:
            lengths.append([sum(map(len, row)) for row in step.rows])
            if not step.has_more:
                break
    return lengths


def rate_and_fill(source: Path, scratch: Path) -> None:
    (path := scratch / source.name).write_bytes(source.read_bytes() * (8_000_000 // source.stat().st_size))
    config, corpus = open_data(path)
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    texts = [row.get("text") or corpus.tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows]
    batches = [texts[at : at + 1000] for at in range(0, len(texts), 1000)]
    backend, rates = corpus.text_tokenizer.backend, []

    def rate(count: Callable[[], int]) -> float:
        began = time.perf_counter()
        return count() / (time.perf_counter() - began)

    for _ in range(3):
        usual = rate(
            lambda: sum(len(x) for batch in batches for x in corpus.tokenizer(batch, verbose=False)["input_ids"])
        )
        raw = rate(lambda: sum(len(x.ids) for batch in batches for x in backend.encode_batch_fast(batch)))
        ours = rate(lambda: sum(map(sum, one_pass(config, corpus))))
        rates.append((ours, ours / usual, ours / raw))
    ours, of_usual, of_raw = map(statistics.median, zip(*rates, strict=True))
    passes = (
        one_pass(config, corpus),
        one_pass(*open_data(source, "train.global_batch_size=1")),
        one_pass(*open_data(source)),
    )
    fills = [statistics.fmean(row for step in steps for row in step) / LENGTH for steps in passes]
    print(
        f"{source.name}: {ours:,.0f} tokens/s: {of_usual:.0%} of tokenizer(texts), {of_raw:.0%} of encode_batch_fast. "
        "Rows are "
        f"{fills[0]:.1%} full; on the file as it is, {fills[1]:.1%} with 1 row a step and {fills[2]:.1%} with {LANES}.",
        flush=True,
    )


def write_large(source: Path, path: Path, megabytes: int, one_group: bool) -> None:
    content = source.read_bytes()
    copies = megabytes * 10**6 // len(content)
    if path.suffix == ".jsonl":
        with open(path, "wb") as stream:
            stream.writelines([content] * copies)
        return
    table = pa.table({"text": pa.array([json.loads(line)["text"] for line in content.splitlines()], pa.large_string())})
    whole = pa.concat_tables([table] * (megabytes * 10**6 // table.nbytes))
    group = len(whole) if one_group else 1000
    pq.write_table(whole, path, row_group_size=group, compression="none", use_dictionary=False, write_statistics=False)


def state_at(share: float, config: Config, corpus: Corpus) -> list[dict[str, Any]]:
    """The lanes' state at about that share of an epoch, reached by reading windows without tokenising them."""
    stream = Stream(corpus, config.train, range(LANES))
    for reader in stream.context.readers.values():
        place = Place()
        while True:
            window = reader.read(place)
            if window.span[1] >= share:
                break
            place = window.next
        for lane, feed in reader.feeds.items():
            feed.next_place = place
            stream.lanes[lane].cursors = [Cursor(0, place)]
    return [lane.to_json() for lane in next(stream).snapshots]


def measure_large(path: Path, resumes: bool) -> None:
    """In a process of its own, for the sake of the memory figure."""
    began = time.perf_counter()
    config, corpus = open_data(path, f"model.model_path={path.parent}")
    stream = Stream(corpus, config.train, range(LANES))
    next(stream)
    first = time.perf_counter() - began
    del stream
    state_at(150e6 / path.stat().st_size, config, corpus)  # through several windows
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    times = []
    for share in (0.01, 0.5, 0.95) if resumes else ():
        state, began = state_at(share, config, corpus), time.perf_counter()
        next(Stream(corpus, config.train, range(LANES), state))
        times.append(f"{time.perf_counter() - began:.2f} s at {share:.0%}")
    print(f"{path.name}: first batch in {first:.1f} s, peak memory {peak:.0f} MiB", *times, sep="; resume ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="JSON Lines with a text column")
    parser.add_argument("chats", type=Path, help="JSON Lines with a messages column")
    parser.add_argument("--only", choices=["rate", "large"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for sample in (options.text, options.chats) if options.only != "large" else ():
            rate_and_fill(sample, folder)
        open_data(options.text)[1].tokenizer.save_pretrained(folder)
        files = [(size, kind) for kind in ("parquet", "one-group.parquet") for size in (200, 2000)] + [(2000, "jsonl")]
        for size, kind in files if options.only != "rate" else ():
            write_large(options.text, large := folder / f"{size}MB.{kind}", size, one_group="one" in kind)
            process = multiprocessing.get_context("spawn").Process(target=measure_large, args=(large, size > 200))
            process.start()
            process.join()
            large.unlink()
