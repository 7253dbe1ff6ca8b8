"""What preparing data in the background costs the training thread, with which it shares the GIL.

python benchmarks/gil.py CHATS.jsonl

A step launches as many tiny operations as a GPU's micro-batch has, and then sleeps, as the host does while it waits for
the GPU. Meanwhile the real stream templates, tokenises and packs eight rows of 2,048 tokens.
"""

import statistics
import sys
import time
from contextlib import closing

import torch

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data.batch import collate
from isotrain.data.edges.corpus import Corpus
from isotrain.data.edges.tail import Prefetcher
from isotrain.data.encoder import TextEncoder
from isotrain.data.stream import Stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPERATIONS, WAIT_SECONDS, STEPS = 2000, 0.12, 100


def launch() -> float:
    matrix = torch.ones(48, 48)  # a matmul of this size takes about as long as launching a kernel
    began = time.perf_counter()
    for _ in range(OPERATIONS):
        torch.mm(matrix, matrix)
    return time.perf_counter() - began


def launch_times(config: Config, corpus: Corpus, reads_while_waiting: bool) -> list[float]:
    stream, seconds = Stream(corpus, config.train, range(config.train.global_batch_size)), []
    with closing(Prefetcher(collate(step.rows) for step in stream)) as batches:
        time.sleep(2)  # the first batches are ready before training starts
        for _ in range(STEPS):
            next(batches)
            if not reads_while_waiting:
                batches.refill()
            seconds.append(launch())
            batches.refill()
            time.sleep(WAIT_SECONDS)
    return seconds


def main(path: str) -> None:
    torch.set_num_threads(1)
    settings = [f"model.model_path={MODEL}", f"data.train_path={path}", "data.max_seq_len=2048"]
    config = load_config(Config, [*settings, f"train.max_steps={2 * STEPS}"])
    corpus = Corpus(config, TextEncoder)
    alone = []
    for _ in range(STEPS):
        alone.append(launch())
        time.sleep(WAIT_SECONDS)
    results = {
        "never": alone,
        "as the step starts": launch_times(config, corpus, reads_while_waiting=False),
        "while the host waits": launch_times(config, corpus, reads_while_waiting=True),
    }
    print("| Data is prepared | Mean ms to launch a step | Slowest |\n| --- | --- | --- |")
    for name, seconds in results.items():
        print(f"| {name} | {1000 * statistics.fmean(seconds):.1f} | {1000 * max(seconds):.1f} |")


if __name__ == "__main__":
    main(sys.argv[1])
