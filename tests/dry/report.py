"""Counts what a training step asks of an H100, and estimates its time. It fails if the compiled path misses a limit.

PYTHONPATH=tests python -m dry.report --case 0.6B --path compiled --kernels 20
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from transformers import Qwen3Config, Qwen3MoeConfig

from dry import costs, graphs, shim
from dry.counting import Workload, count
from dry.ledger import COLLECTIVE, GRAPH_CALL, HOST_WAIT, MICRO_BATCH, OPERATION, PAGEABLE_UPLOAD, STEP, select
from dry.sampling import LEAST_TOKENS_A_WAIT, waits_in_a_step

METHOD = """\
Times are estimates from counted operations, and no GPU was used. A kernel costs the larger of FLOPs / 798 T and
bytes / 3.0 T, plus 1.5 µs a launch. Attention runs at 330 TFLOP/s. Communication and the host's time are left out."""

PATHS = ["eager", "compiled", "bitwise"]


@dataclass(frozen=True)
class Case:
    title: str
    workload: Workload
    max_milliseconds: float | None = None
    max_operations: int | None = None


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
        Workload(qwen3(layers=28, hidden=1024, mlp=3072, heads=16, is_tied=True), gpus=1, documents=(2048,) * 8),
        max_milliseconds=160,
        max_operations=1999,
    ),
    "8B": Case(
        "Qwen3-8B on eight GPUs, 8,192 tokens each",
        Workload(qwen3(layers=36, hidden=4096, mlp=12288, heads=32, is_tied=False), gpus=8, documents=(4096,) * 2),
        max_milliseconds=680,
    ),
    "30B-A3B": Case(
        "Qwen3-30B-A3B, ep_size 8, 4,096 tokens each",
        Workload(qwen3_moe(layers=48), gpus=8, documents=(4096,), ep_size=8),
    ),
}


def count_apart(workload, compiles, assembles=False, bitwise=False):
    """Count in a new process, which the pretend GPU may take over."""
    shim.build()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(count, workload, compiles, assembles, bitwise).result()


def figures_of(workload, counts):
    """One column of the table."""
    entries = counts.entries
    operations = select(entries, OPERATION)
    block_graphs = [entry for entry in select(entries, GRAPH_CALL) if entry.name != graphs.OTHER]
    milliseconds = Counter()
    for entry in operations:
        milliseconds[entry.cost.group] += 1000 * entry.cost.seconds(workload.attention_pairs)
    return {
        "operations a micro-batch": len(select(entries, OPERATION, MICRO_BATCH)),
        "operations in the rest of the step": len(select(entries, OPERATION, STEP)),
        "kernel launches a step": sum(entry.cost.launches for entry in operations),
        "GB moved a step": sum(entry.cost.bytes for entry in operations) / 1e9,
        "graphs a block": len(block_graphs) / workload.hf_config.num_hidden_layers,
        "graphs compiled for all blocks": counts.block_compilations,
        "recompilations": counts.recompilations,
        "collectives a step": len(select(entries, COLLECTIVE)),
        "host waits in a micro-batch": len(select(entries, HOST_WAIT, MICRO_BATCH)),
        "host waits in the rest of the step": len(select(entries, HOST_WAIT, STEP)),
        "uploads from pageable memory": len(select(entries, PAGEABLE_UPLOAD)),
        "estimated ms a step": milliseconds.total(),
        **{f"  {group}": milliseconds[group] for group in (costs.MATMUL, costs.ATTENTION, costs.REST)},
    }


def missed_limits(case, figures):
    """A sentence for each limit that the compiled path's figures miss."""
    workload = case.workload
    limits = {
        "graphs compiled for all blocks": 1,
        "recompilations": 0,
        "host waits in a micro-batch": workload.hf_config.num_hidden_layers if workload.ep_size > 1 else 0,
        "uploads from pageable memory": 0,
        "operations a micro-batch": case.max_operations,
        "estimated ms a step": case.max_milliseconds,
    }
    missed = []
    for name, limit in limits.items():
        if limit is not None and figures[name] > limit:
            missed.append(f"{case.title}: {_format(figures[name])} {name}, where the limit is {limit:,}.")
    if figures["graphs a block"] != 1:
        missed.append(f"{case.title}: {_format(figures['graphs a block'])} graphs a block, where there should be 1.")
    return missed


def print_table(title, columns):
    print(f"\n{title:<44}" + "".join(f"{path:>12}" for path in columns))
    for name in next(iter(columns.values())):
        print(f"{name:<44}" + "".join(f"{_format(figures[name]):>12}" for figures in columns.values()))


def print_waits(path, entries):
    found = select(entries, HOST_WAIT) + select(entries, PAGEABLE_UPLOAD)
    for text, times in Counter(map(str, found)).items():
        print(f"{path}: {text} (x{times})")


def print_costliest(path, workload, entries, number):
    """Calls of a kernel are grouped by their size, which tells its uses apart."""
    seconds = defaultdict(list)
    for entry in select(entries, OPERATION):
        seconds[entry.name, entry.cost.bytes, entry.site].append(entry.cost.seconds(workload.attention_pairs))
    print(f"\n{'ms':>8}{'calls':>7}{'MB each':>9}  the costliest kernels, {path}")
    for (name, size, site), times in sorted(seconds.items(), key=lambda item: -sum(item[1]))[:number]:
        print(f"{1000 * sum(times):8.2f}{len(times):7}{size / 1e6:9.1f}  {name[:70]} at {site}")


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
    parser.add_argument("--path", choices=PATHS, help="only this path; bitwise is compiled too")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N costliest kernels")
    options = parser.parse_args(argv)
    if reason := shim.why_unavailable():
        print(f"Nothing was counted: {reason}.")
        return 0

    print(METHOD)
    missed = []
    for name, case in CASES.items():
        if options.case not in (None, name):
            continue
        paths = [options.path] if options.path else PATHS
        if case.workload.ep_size > 1:
            paths = [path for path in paths if path != "bitwise"]  # which refuses it
        if not paths:
            continue
        counts = {path: count_apart(case.workload, path != "eager", bitwise=path == "bitwise") for path in paths}
        columns = {path: figures_of(case.workload, counts[path]) for path in paths}
        print_table(case.title, columns)
        for path in paths:
            print_waits(path, counts[path].entries)
            if options.kernels:
                print_costliest(path, case.workload, counts[path].entries, options.kernels)
        if "compiled" in paths:
            missed += missed_limits(case, columns["compiled"])
        if "compiled" in paths and "bitwise" in paths:
            ratio = columns["bitwise"]["estimated ms a step"] / columns["compiled"]["estimated ms a step"]
            print(
                f"train.bitwise adds an estimated {ratio - 1:.1%}. That leaves out its exchange of rows, and that "
                "attention's deterministic backward pass is slower."
            )
    if options.case in (None, "sampling"):
        missed += report_sampling()
    for sentence in missed:
        print(f"Missed. {sentence}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
