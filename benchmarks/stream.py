"""The data stream at a cluster's size: one rank's share of it, on C4's rows repeated, with no model.

python benchmarks/stream.py c4_en_1000.jsonl [--only reading] [--steps 5000]
"""

import argparse
import gzip
import itertools
import json
import math
import multiprocessing
import pickle
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import full_steps
from isotrain.data.encoder import TextEncoder
from isotrain.data.files.manifest import OneRank
from isotrain.data.files.storage import File, traffic
from isotrain.data.order import ONE_EPOCH, LaneState
from isotrain.data.stream import Stream, lanes_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 1 << 20


def open_data(
    path: Path | str, batch: int, *overrides: str, length: int = 4096, ranks: OneRank | None = None
) -> tuple[Config, Corpus]:
    settings = [f"data.train_path={path}", f"data.max_seq_len={length}", f"train.global_batch_size={batch}"]
    config = load_config(Config, [f"model.model_path={MODEL}", *settings, *overrides])
    return config, Corpus(config, TextEncoder, ranks=ranks)


def memory(field: str) -> float:
    """Returns this process's current (VmRSS) or peak (VmHWM) memory in MiB."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def in_new_process(function: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


def link_copies(file: Path, count: int) -> Path:
    """Returns a folder of hard links to a file, which take no room."""
    folder = Path(tempfile.mkdtemp(dir=file.parent))
    for number in range(count):
        (folder / f"{number:05}.{file.name}").hardlink_to(file)
    return folder


def write_gzip(texts: list[str], path: Path, mebibytes: int) -> Path:
    member = gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    path.write_bytes(member * (mebibytes * MIB // len(member)))
    return path


def stored_bytes(corpus: Corpus, epoch_progress: int) -> float:
    return epoch_progress / ONE_EPOCH * corpus.sources[0].size


def reading(texts: list[str], scratch: Path, steps: int) -> None:
    """Bytes read for each byte trained on, memory, and what resuming reads."""
    shard = write_gzip(texts, scratch / "310.json.gz", 310)
    for files, batch, ranks in [(60, 1024, 128), (128, 1024, 128), (1024, 4096, 1024), (1024, 4096, 128)]:
        print(f"{files} gzip files of 310 MiB, batch {batch} on {ranks} ranks:", flush=True)
        in_new_process(read_as_one_rank, link_copies(shard, files), batch, ranks, steps)


def read_as_one_rank(folder: Path, batch: int, ranks: int, steps: int) -> None:
    config, corpus = open_data(folder, batch, f"train.max_steps={steps}")  # which may take several epochs
    lanes = lanes_of(0, ranks, batch)
    bytes_before, began, epoch_progress = traffic.bytes_read, time.perf_counter(), 0
    with closing(Stream(corpus, config.train, lanes)) as stream:
        for number, step in enumerate(itertools.islice(stream, steps), 1):
            epoch_progress += step.epoch_progress
            if number in (steps // 10, steps // 2, steps):
                ratio = (traffic.bytes_read - bytes_before) / stored_bytes(corpus, epoch_progress)
                print(
                    f"  to step {number}: reads {ratio:.2f} times what it trains on, "
                    f"{1000 * (time.perf_counter() - began) / number:.0f} ms a step, "
                    f"{memory('VmRSS'):.0f} MiB (peak {memory('VmHWM'):.0f})",
                    flush=True,
                )
    resume(config, corpus, lanes, [snapshot.to_json() for snapshot in step.snapshots])


def resume(config: Config, corpus: Corpus, lanes: range, state: list[LaneState]) -> None:
    ranges: dict[File, list[tuple[int, int]]] = defaultdict(list)
    read = File.read

    def recording_read(file: File, start: int, stop: int) -> bytes:
        ranges[file].append((start, stop))
        return read(file, start, stop)

    began = time.perf_counter()
    with mock.patch.object(File, "read", recording_read), closing(Stream(corpus, config.train, lanes, state)) as stream:
        next(stream)
    sizes = [sum(stop - start for start, stop in pairs) for pairs in ranges.values()]
    furthest = [max(stop for _, stop in pairs) for pairs in ranges.values()]
    most_passes = max(size / reach for size, reach in zip(sizes, furthest, strict=True))
    print(
        f"  resuming takes {time.perf_counter() - began:.1f} s, and reads {sum(sizes) / MIB:.0f} MiB of "
        f"{len(ranges)} file(s), each at most {most_passes:.2f} times",
        flush=True,
    )


def mixing(texts: list[str], scratch: Path, steps: int) -> None:
    """How many files a step draws on."""
    config, corpus = open_data(link_copies(write_gzip(texts, scratch / "28.json.gz", 28), 60), batch=64)
    with closing(Stream(corpus, config.train, range(64))) as stream:
        counts = [
            len({item.record.container.file for item in step.taken})
            for step in itertools.islice(stream, min(steps, 600))
        ]
    print(f"60 gzip files of 28 MiB, batch 64: each of {len(counts)} steps draws on at least {min(counts)}", flush=True)


def remote(texts: list[str], scratch: Path, steps: int) -> None:
    """The bytes that a hub on this machine serves to all ranks for an epoch, over the bytes that it holds."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.hub import MockHub

    table = pa.table({"text": texts * 10})
    pq.write_table(table, scratch / "rows.parquet", row_group_size=1000)
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    write_gzip(texts, scratch / "rows.json.gz", 9)
    open_data(scratch / "rows.jsonl", 1)[1].tokenizer.save_pretrained(scratch / "tokenizer")
    for name in ("rows.parquet", "rows.jsonl", "rows.json.gz"):
        folder = link_copies(scratch / name, 16)
        with MockHub(scratch / "cache") as hub:
            hub.push("datasets/owner/set", folder)
            config, corpus = open_data("hf://datasets/owner/set", 128, f"model.model_path={scratch / 'tokenizer'}")
            start_up, epoch_progress = hub.bytes_served, 0
            with closing(Stream(corpus, config.train, lanes_of(0, 16, 128))) as stream:
                for step in stream:
                    epoch_progress += step.epoch_progress
                    if not step.has_more:
                        break
            needed = stored_bytes(corpus, epoch_progress)
            print(
                f"hf://, 16 times {name}, batch 128 on 16 ranks: a rank fetches "
                f"{(hub.bytes_served - start_up) / needed:.2f} times the bytes that it trains on, and "
                f"{(hub.bytes_served - start_up * 15 / 16) / needed:.2f} with its share of start-up",
                flush=True,
            )


class Recorder(OneRank):
    """Does a whole job's start-up, and keeps what the ranks would send each other."""

    def __init__(self) -> None:
        self.messages: list[bytes] = []

    def gather(self, value: Any) -> list[Any]:
        self.messages.append(pickle.dumps([value]))
        return [value]

    def on_main(self, action: Callable[[], Any]) -> Any:
        result = action()
        self.messages.append(pickle.dumps(result))
        return result


class Replayer(OneRank):
    """Is the second of 128 ranks, which does its own part of start-up and receives the others'."""

    rank = 1
    size = 128

    def __init__(self, messages: list[bytes]) -> None:
        self.messages = iter(messages)

    def gather(self, value: Any) -> Any:
        return pickle.loads(next(self.messages))

    def on_main(self, action: Callable[[], Any]) -> Any:
        return pickle.loads(next(self.messages))


def many_files(texts: list[str], scratch: Path, steps: int) -> None:
    """What ten times the files cost a rank."""
    pq.write_table(pa.table({"text": texts * 100}), scratch / "groups.parquet", row_group_size=100)
    for files in (150, 1500):
        folder, recorder, began = link_copies(scratch / "groups.parquet", files), Recorder(), time.perf_counter()
        open_data(folder, 1024, ranks=recorder)
        print(
            f"{files} Parquet files of 1,000 row groups, batch 1024 on 128 ranks: "
            f"the job's listing would take one process {time.perf_counter() - began:.1f} s",
            flush=True,
        )
        in_new_process(start_as_one_rank, folder, recorder.messages, min(steps, 500))


def start_as_one_rank(folder: Path, messages: list[bytes], steps: int) -> None:
    began = time.perf_counter()
    config, corpus = open_data(folder, 1024, ranks=Replayer(messages))
    with closing(Stream(corpus, config.train, lanes_of(1, 128, 1024))) as stream:
        next(stream)
        first = time.perf_counter()
        for _ in range(steps):
            next(stream)
    print(
        f"  a rank has its first batch in {first - began:.1f} s, then takes "
        f"{1000 * (time.perf_counter() - first) / steps:.0f} ms a step, and {memory('VmHWM'):.0f} MiB at most",
        flush=True,
    )


def epochs(texts: list[str], scratch: Path, steps: int) -> None:
    """The steps that an epoch takes, beside those that could hold its tokens."""
    rng = random.Random(0)
    books = ["\n".join(rng.choices(texts, k=500)) for _ in range(5)]
    for name, documents in [("200,000 documents", texts * 200), ("with five books", texts * 200 + books)]:
        with open(scratch / "numbered.jsonl", "w") as file:
            file.writelines(json.dumps({"text": f"{number}: {text}"}) + "\n" for number, text in enumerate(documents))
        config, corpus = open_data(scratch / "numbered.jsonl", batch=512, length=2048)
        seen: Counter[int] = Counter()
        step_count = tokens = epoch_progress = 0
        with closing(Stream(corpus, config.train, range(512))) as stream:
            for step in full_steps(stream):
                step_count += 1
                tokens += sum(len(item.sample) for item in step.taken)
                epoch_progress += step.epoch_progress
                starts = [item.sample.ids[:8].tolist() for item in step.taken if item.piece == 0]
                seen.update(
                    int(text.partition(":")[0]) for text in corpus.tokenizer.batch_decode(starts or [[]]) if text
                )
                if not step.has_more:
                    break
        is_exact = seen == dict.fromkeys(range(len(documents)), 1) and epoch_progress == ONE_EPOCH
        print(
            f"{name}, batch 512 of 2,048: {step_count} steps, where {math.ceil(tokens / 512 / 2048)} hold the tokens. "
            f"Every row exactly once: {is_exact}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reading, mixing, remote, many_files, epochs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="JSON Lines with a text column")
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    rows = [json.loads(line)["text"] for line in options.text.read_bytes().splitlines()]
    for part_name in options.only:
        with tempfile.TemporaryDirectory() as scratch_name:
            parts[part_name](rows, Path(scratch_name), options.steps)
