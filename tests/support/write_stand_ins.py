"""A tiny Qwen3, and Parquet shards with tulu's columns, sorted by source as tulu's are.

    PYTHONPATH=tests python -m support.write_stand_ins tests/e2e/stand_ins

The result is committed, since stored curves hash its bytes, which vary with the processor and the libraries.
"""

import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from support import SAMPLE
from support.models import save_tiny_model


def write_stand_ins(root):
    save_tiny_model(root / "Qwen" / "Qwen3-0.6B-Base")
    exchanges = [json.loads(line)["messages"] for line in (SAMPLE / "train.jsonl").read_text().splitlines()]
    rng, folder = random.Random(0), root / "tulu-3-sft-mixture" / "data"
    folder.mkdir(parents=True)
    for shard, (source, count) in enumerate([("atlas", 900), ("atlas", 300), ("table", 800)]):
        pool = [exchange for exchange in exchanges if source in exchange[1]["content"]]
        chats = [[turn for _ in range(rng.randint(1, 12)) for turn in rng.choice(pool)] for _ in range(count)]
        table = pa.table(
            {"id": [f"{shard}-{at}" for at in range(count)], "messages": chats, "source": [source] * count}
        )
        pq.write_table(table, folder / f"train-{shard:05}-of-00003.parquet", row_group_size=100, compression="zstd")


if __name__ == "__main__":
    write_stand_ins(Path(sys.argv[1]))
