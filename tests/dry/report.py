"""Counts what a training step asks of an H100, and fails if a compiled path is over its budget. Nothing is timed.

PYTHONPATH=tests python -m dry.report --case 0.6B --path compiled --kernels 20
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from transformers import Qwen3Config, Qwen3MoeConfig

from dry import graphs, shim
from dry.counting import Workload, count
from dry.ledger import (
    COLLECTIVE,
    GRAPH_CALL,
    HOST_WAIT,
    MICRO_BATCH,
    OPERATION,
    PAGEABLE_UPLOAD,
    SLOW_KERNEL,
    STEP,
    select,
)
from dry.sampling import LEAST_TOKENS_A_WAIT, waits_in_a_step

COMPILED = {"train.torch_compile.enable": True}
PATHS = {
    "eager": {"train.torch_compile.enable": False},
    "compiled": COMPILED,
    "deterministic": COMPILED | {"train.enable_full_determinism": True},
    "bitwise": COMPILED | {"train.bitwise": True},
}
# Two packed rows of 2,048 tokens, one of which has a long chat.
CHATS = (1597, 244, 121, 86, 613, 456, 339, 276, 213, 151)


@dataclass(frozen=True)
class Case:
    title: str
    workload: Workload
    budgets: dict[str, tuple[int, int]]  # of operations and GB a step, by path, about a tenth above what was counted


def qwen3(layers, hidden, mlp, heads, is_tied):
    return Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151_936,
        tie_word_embeddings=is_tied,
    )


def qwen3_moe(layers):
    return Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=151_936,
    )


CASES = {
    "0.6B": Case(
        "Qwen3-0.6B on one GPU, 16,384 tokens",
        Workload(qwen3(layers=28, hidden=1024, mlp=3072, heads=16, is_tied=True), gpus=1, documents=CHATS * 4),
        {"compiled": (1450, 240), "deterministic": (1550, 240), "bitwise": (3450, 265)},
    ),
    "8B": Case(
        "Qwen3-8B on eight GPUs, 8,192 tokens each",
        Workload(qwen3(layers=36, hidden=4096, mlp=12288, heads=32, is_tied=False), gpus=8, documents=CHATS * 2),
        {"compiled": (2075, 600), "deterministic": (2200, 600), "bitwise": (3300, 695)},
    ),
    "30B-A3B": Case(
        "Qwen3-30B-A3B, ep_size 8, 4,096 tokens each",
        Workload(qwen3_moe(layers=48), gpus=8, documents=CHATS, ep_size=8),
        {"compiled": (5825, 660)},
    ),
}


def count_apart(workload, path, assembles=False):
    """Count in a new process, which the pretend GPU may take over."""
    shim.build()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(count, workload, PATHS[path], assembles).result()


def figures_of(workload, counts):
    """One column of the table."""
    entries = counts.entries
    operations = select(entries, OPERATION)
    block_graphs = [entry for entry in select(entries, GRAPH_CALL) if entry.name != graphs.OTHER]
    return {
        "operations a step": len(operations),
        "  of which outside the micro-batch": len(select(entries, OPERATION, STEP)),
        "GB moved a step": sum(entry.cost.bytes for entry in operations) / 1e9,
        "graphs a block": len(block_graphs) / workload.hf_config.num_hidden_layers,
        "graphs compiled for all blocks": counts.block_compilations,
        "recompilations": counts.recompilations,
        "collectives a step": len(select(entries, COLLECTIVE)),
        "host waits in a micro-batch": len(select(entries, HOST_WAIT, MICRO_BATCH)),
        "host waits in the rest of the step": len(select(entries, HOST_WAIT, STEP)),
        "uploads from pageable memory": len(select(entries, PAGEABLE_UPLOAD)),
        "slow kernels": len(select(entries, SLOW_KERNEL)),
    }


def missed_limits(case, path, figures):
    """A sentence for each limit that a compiled path's figures miss."""
    workload, title = case.workload, f"{case.title}, {path}"
    operations, gigabytes = case.budgets[path]
    limits = {
        "graphs compiled for all blocks": 1,
        "recompilations": 0,
        "host waits in a micro-batch": workload.hf_config.num_hidden_layers if workload.ep_size > 1 else 0,
        "uploads from pageable memory": 0,
        "slow kernels": 0,
        "operations a step": operations,
        "GB moved a step": gigabytes,
    }
    missed = []
    for name, limit in limits.items():
        if figures[name] > limit:
            missed.append(f"{title}: {_format(figures[name])} {name}, where the limit is {limit:,}.")
    if figures["graphs a block"] != 1:
        missed.append(f"{title}: {_format(figures['graphs a block'])} graphs a block, where there should be 1.")
    return missed


def print_table(title, columns):
    print(f"\n{title:<44}" + "".join(f"{path:>15}" for path in columns))
    for name in next(iter(columns.values())):
        print(f"{name:<44}" + "".join(f"{_format(figures[name]):>15}" for figures in columns.values()))


def print_waits(path, entries):
    found = select(entries, HOST_WAIT) + select(entries, PAGEABLE_UPLOAD) + select(entries, SLOW_KERNEL)
    for text, times in Counter(map(str, found)).items():
        print(f"{path}: {text} (x{times})")


def print_costliest(path, entries, number):
    """Calls of a kernel are grouped by their size, which tells its uses apart."""
    calls = Counter((entry.name, entry.cost.bytes, entry.site) for entry in select(entries, OPERATION))
    print(f"\n{'GB':>8}{'calls':>7}{'MB each':>9}  the kernels that move the most, {path}")
    for (name, size, site), times in sorted(calls.items(), key=lambda item: -item[0][1] * item[1])[:number]:
        print(f"{size * times / 1e9:8.2f}{times:7}{size / 1e6:9.1f}  {name[:70]} at {site}")


def report_sampling():
    """Prints the waits of a step of RL, and returns a sentence if they are too many."""
    with tempfile.TemporaryDirectory() as folder:
        waits, longest, sampled = waits_in_a_step(Path(folder))
    print(
        f"\nA step of GRPO on a tiny model, update included: {waits} host waits for {sampled:,} sampled tokens, or one "
        f"for every {longest / waits:.1f} tokens of the longest completion."
    )
    if waits * LEAST_TOKENS_A_WAIT > longest:
        return [f"Sampling waits more often than once in {LEAST_TOKENS_A_WAIT} tokens."]
    return []


def _format(number):
    return f"{number:,.0f}" if number == int(number) else f"{number:,.1f}"


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", choices=[*CASES, "sampling"], help="only this model, or only RL's sampler")
    parser.add_argument("--path", choices=PATHS, help="only this path; all but eager are compiled")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N that move the most bytes")
    options = parser.parse_args(argv)
    if reason := shim.why_unavailable():
        print(f"Nothing was counted: {reason}.")
        return 0

    missed = []
    for name, case in CASES.items():
        if options.case not in (None, name):
            continue
        paths = [path for path in ("eager", *case.budgets) if options.path in (None, path)]
        if not paths:
            continue
        counts = {path: count_apart(case.workload, path) for path in paths}
        columns = {path: figures_of(case.workload, counts[path]) for path in paths}
        print_table(case.title, columns)
        for path in paths:
            print_waits(path, counts[path].entries)
            if options.kernels:
                print_costliest(path, counts[path].entries, options.kernels)
            if path in case.budgets:
                missed += missed_limits(case, path, columns[path])
    if options.case in (None, "sampling"):
        missed += report_sampling()
    for sentence in missed:
        print(f"Missed. {sentence}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
