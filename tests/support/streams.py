"""Running the data stream as a job's ranks would, with no model. Each document's first two tokens name it."""

import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

from isotrain.configs.loader import load_config
from isotrain.configs.schema import Config
from isotrain.data import Corpus, TextEncoder
from isotrain.data.edges.tail import full_steps
from isotrain.data.options.stages import end_stage
from isotrain.data.order import Decisions
from isotrain.data.stream import Stream, lanes_of
from support import flags


def documents(numbers, rng, longest=30):
    return [{"input_ids": [number // 500, number % 500, *[7] * rng.randint(0, longest)]} for number in numbers]


def names(rows):
    return [[int(sample.ids[0] * 500 + sum(sample.ids[1:2])) for sample in row] for row in rows]


def flat(steps):
    return [name for rows, _, _ in steps for row in rows for name in row]


class ThreadRank:
    """One of several threads that exchange values as ranks do."""

    def __init__(self, rank, barrier, slots):
        self.rank, self.barrier, self.slots = rank, barrier, slots

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def sync_errors(self):
        return nullcontext()


def next_stage(settings, corpus, state):
    """Opens the data of a recipe that goes on from these lanes, as `reset_data` does."""
    decisions = Decisions.from_json(json.loads(json.dumps(dataclasses.asdict(corpus.decisions))))
    end_stage(decisions.sources[: len(corpus.sources)], state)
    config = load_config(Config, flags(settings))
    return config, Corpus(config, TextEncoder, recall=lambda corpus: decisions)


def run(config, corpus, ranks=1, state=None, limit=10_000):
    """Each step's rows, epoch progress and state, put together from the ranks' own streams."""
    barrier, slots = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run_rank(rank):
        world, steps = ThreadRank(rank, barrier, slots), []
        stream = Stream(corpus, config.train, lanes_of(rank, ranks, config.train.global_batch_size), state)
        with closing(stream):
            for step in full_steps(stream, world):
                parts = world.gather(step)
                if rank == 0:
                    steps.append(put_together(parts))
                if not any(part.has_more for part in parts) or world.gather(len(steps))[0] == limit:
                    return steps

    def run_or_release_the_others(rank):
        try:
            return run_rank(rank)
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run_or_release_the_others, range(ranks)))[0]  # noqa: RUF015  # any rank's error is raised


def put_together(parts):
    numbered = sorted(pair for part in parts for pair in zip(part.lanes, names(part.rows), strict=True))
    state = json.loads(json.dumps([lane.to_json() for part in parts for lane in part.snapshots]))
    return [row for _, row in numbered], sum(part.epoch_progress for part in parts), state
