"""Runs a task's own script on real ranks, each with a pretend GPU, and judges what they did."""

import faulthandler
import importlib
import os
import pickle
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from dry import device, graphs, ledger, shim
from dry.ledger import MICRO_BATCH, STEP, select
from isotrain.training import loop
from support import flags
from support.ranks import Job


@dataclass
class DryRun:
    status: int
    output: str
    entries: list[ledger.Entry]  # of all ranks

    def faults(self):
        """What would slow a real GPU down, each with its source line."""
        waits = select(self.entries, ledger.HOST_WAIT, MICRO_BATCH)
        uploads = select(self.entries, ledger.PAGEABLE_UPLOAD, MICRO_BATCH, STEP)
        return _tally(waits + uploads + select(self.entries, ledger.SLOW_KERNEL, MICRO_BATCH))

    def costs_of_step(self, number):
        """The first rank's reads from the device in a step, and its small collectives.

        Those of FSDP aren't small, nor the all-to-alls in which Ulysses and Muon move activations and gradients.
        """
        marks = [index for index, entry in enumerate(self.entries) if entry.kind == ledger.NEXT_STEP]
        start, stop = marks[number - 1], marks[number]
        entries = self.entries[start:stop]
        large = [entry for entry in select(entries, ledger.COLLECTIVE) if entry.is_fsdps or "alltoall" in entry.name]
        collectives = self.entries[stop].name - self.entries[start].name
        return len(select(entries, ledger.HOST_WAIT)), collectives - len(large)

    def summary(self):
        """The run's totals over all ranks, and its host waits."""
        lines = []
        for part in (MICRO_BATCH, STEP, ledger.OUTSIDE):
            operations = select(self.entries, ledger.OPERATION, part)
            megabytes = sum(entry.cost.bytes for entry in operations) / 1e6
            compiled = len(select(self.entries, ledger.COMPILATION, part))
            called = len(select(self.entries, ledger.GRAPH_CALL, part))
            collectives = dict(Counter(entry.name for entry in select(self.entries, ledger.COLLECTIVE, part)))
            lines.append(
                f"{part}: {len(operations)} operations, {megabytes:.0f} MB, "
                f"{compiled} graphs compiled, {called} graph calls, collectives {collectives}"
            )
        return "\n".join(lines + _tally(select(self.entries, ledger.HOST_WAIT, MICRO_BATCH, STEP)))


def _tally(entries):
    counts = Counter(map(str, entries))
    return [f"{text} (x{count})" for text, count in counts.items()]


def dry_run(settings, ranks=1, task="text", prepare=None):
    """Run a task to its end. Each rank first calls `prepare`, a function of an importable module."""
    shim.build()
    with tempfile.TemporaryDirectory() as folder:
        outcome = Job(ranks, (__name__, "run_rank"), task, flags(settings), prepare, Path(folder)).wait(timeout=400)
        entries = [entry for path in sorted(Path(folder).iterdir()) for entry in pickle.loads(path.read_bytes())]
    return DryRun(outcome.status, outcome.output, entries)


def run_rank(task, argv, prepare, folder):
    faulthandler.enable()  # a kernel that reads freed memory says where
    os.environ["LOCAL_RANK"] = "0"  # as if each rank were a node with one GPU
    device.install()
    graphs.install(uses_inductor=False)
    use_gloo_for_nccl()
    ledger.follow_profile_marks()
    _mark_steps()
    if prepare:
        prepare()
    try:
        importlib.import_module(f"isotrain.tasks.train_{task}").main(argv)
    finally:
        (folder / os.environ["RANK"]).write_bytes(pickle.dumps(ledger.ENTRIES))


def _mark_steps():
    """Notes where the loop asks for each step. Process groups count their own collectives, those on the host too."""
    steps = loop.Training._read_source

    def mark():
        groups = dist.distributed_c10d._world.pg_map
        ledger.note(ledger.NEXT_STEP, sum(_collectives_so_far(group) for group in groups))

    def marked(*arguments):
        mark()
        with ledger.within(STEP):
            for step in steps(*arguments):
                yield step
                mark()

    loop.Training._read_source = marked


def _collectives_so_far(group):
    backends = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def use_gloo_for_nccl():
    init_process_group = dist.init_process_group

    def init_with_gloo(backend, **options):
        assert "cuda:nccl" in backend
        init_process_group(backend.replace("nccl", "gloo"), **options)

    dist.init_process_group = init_with_gloo
