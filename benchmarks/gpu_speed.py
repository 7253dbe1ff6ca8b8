"""The measurements of `make gpu`, printed as Markdown as they come. Without a GPU, the shapes are tiny.

Contenders run one after another, so that each has the whole device.
"""

import argparse
import importlib.util
import itertools
import json
import re
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from gpu_trace import CPU_WORK, GPU_WORK, read_activity, top_kernels
from trainers import (
    HAS_GPU,
    QWEN3_SMALL,
    Contender,
    ContenderFailed,
    Running,
    product_rate,
    random_qwen3,
    random_rows,
    rows,
)

from isotrain.training.throughput import peak_flops

QWEN3_8B_BLOCKS = QWEN3_SMALL | {
    "vocab_size": 4096,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 16}
WARM_UP_STEPS, TIMED_STEPS, TRACED_STEPS = (5, 20, 2) if HAS_GPU else (2, 2, 2)
LOSS_TOLERANCE = 2e-2 if HAS_GPU else 1e-4
WORTH_NOTING = re.compile(r"^warning: .*|skipping cudagraph.*", re.MULTILINE)


@dataclass
class Measurement:
    name: str
    run: Running
    seconds: float  # for a step, on average


class Bench:
    """A model with random weights and rows of random tokens, on which each contender makes a row of a table."""

    def __init__(self, title: str, shape: dict[str, Any], batch: int, length: int, scratch: Path) -> None:
        if not HAS_GPU:
            title, shape, length = f"Rehearsal on the CPU. A tiny stand-in for {title}", shape | TINY, length // 64
        self.scratch, self.tokens, self.flops = scratch, batch * length, batch * row_flops(shape, length)
        self.measured: list[Measurement] = []
        self.notes: list[str] = []

        data = scratch / "rows.jsonl"
        row_count = batch * (WARM_UP_STEPS + TIMED_STEPS + TRACED_STEPS + 3)
        lines = map(json.dumps, itertools.islice(random_rows(length, shape["vocab_size"]), row_count))
        data.write_text("\n".join(lines) + "\n")
        self.job = {"model": random_qwen3(scratch / "model", shape), "data": str(data), "task": "text", "lora": False}
        self.job |= {"batch": batch, "length": length, "lr": 1e-5}

        known_peak = peak_flops(torch.device("cuda" if HAS_GPU else "cpu"), torch.bfloat16)
        matmul_rate = product_rate()
        torch.cuda.empty_cache()
        self.peak = known_peak or matmul_rate
        basis = f"the data sheet's {known_peak / 1e12:.0f} TFLOP/s" if known_peak else "that, for want of a known peak"
        print(
            f"{title}, with {shape['num_hidden_layers']} layers and a vocabulary of {shape['vocab_size']:,}. "
            f"A step is {batch} rows of {length:,} tokens and one AdamW update of fp32 weights. "
            f"{TIMED_STEPS} steps are timed, after {WARM_UP_STEPS} of warm-up. "
            f"A large matmul ran at {matmul_rate / 1e12:.3g} TFLOP/s. MFU is against {basis}.\n"
        )
        print("| Trainer | Tokens/s | MFU | ms a step (range) | Peak GiB | Warm-up, s | Loss gap |")
        print("| --- " * 7 + "|")

    def measure(self, contender: Contender, more_steps: int = 0) -> Measurement | None:
        """Time a contender and print its row. Gives None if it fails, or if its losses aren't the first one's."""
        if not HAS_GPU:  # on tiny shapes, threads mostly wait for each other
            contender = replace(contender, threads=1)
        run = Running(contender, self.job, self.scratch)
        try:
            for _ in range(WARM_UP_STEPS + TIMED_STEPS + more_steps):
                run.take_turn()
        except ContenderFailed:
            return self.pass_over(contender, why_it_failed(run.log.read_text()))
        except KeyboardInterrupt:
            self.pass_over(contender, "was stopped before it finished")
            raise
        finally:
            run.stop()
            log = run.log.read_text()
            print(f"===== {contender.name}\n{log}", file=sys.stderr)
            warnings = list(dict.fromkeys(WORTH_NOTING.findall(log)))
            self.notes += [f"- {contender.name} said: {warning[:300]}" for warning in warnings[:5]]

        first = self.measured[0].run if self.measured else run
        gaps = [abs(a["loss"] / b["loss"] - 1) for a, b in zip(run.results, first.results, strict=False)]
        if not all(gap <= LOSS_TOLERANCE for gap in gaps):
            return self.pass_over(contender, "has losses that differ from the first trainer's, or aren't finite")

        times = [result["seconds"] for result in run.results]
        warm_up, timed = times[:WARM_UP_STEPS], times[WARM_UP_STEPS : WARM_UP_STEPS + TIMED_STEPS]
        measurement = Measurement(contender.name, run, statistics.fmean(timed))
        self.measured.append(measurement)
        print(
            f"| {contender.name} | {self.tokens / measurement.seconds:,.0f} | {self.mfu(measurement):.1%} "
            f"| {1000 * measurement.seconds:.1f} ({1000 * min(timed):.1f} to {1000 * max(timed):.1f}) "
            f"| {run.results[-1]['memory']:.1f} | {sum(warm_up):.0f} | {max(gaps):.0e} |"
        )
        return measurement

    def measure_or_exit(self, contender: Contender, more_steps: int = 0) -> Measurement:
        measurement = self.measure(contender, more_steps)
        if measurement is None:
            self.conclude()
            sys.exit(1)
        return measurement

    def pass_over(self, contender: Contender, reason: str) -> None:
        print(f"| {contender.name} | no result " + "| - " * 5 + "|")
        self.notes.append(f"- {contender.name} {reason}.")

    def mfu(self, measurement: Measurement) -> float:
        return self.flops / measurement.seconds / self.peak

    def conclude(self, *findings: str) -> None:
        print("", *self.notes, *(f"- {finding}" for finding in findings), sep="\n")


def row_flops(shape: dict[str, Any], length: int) -> float:
    """The operations that training on a row needs, whoever trains: causal attention, and no recomputation."""
    hidden, layers = shape["hidden_size"], shape["num_hidden_layers"]
    query_width = shape["num_attention_heads"] * shape["head_dim"]
    key_width = shape["num_key_value_heads"] * shape["head_dim"]
    block_weights = hidden * (2 * query_width + 2 * key_width + 3 * shape["intermediate_size"])
    blocks = 6 * block_weights * layers * length
    attention = 12 * query_width * layers * length * (length + 1) / 2
    head = 6 * hidden * shape["vocab_size"] * (length - 1)
    return blocks + attention + head


def why_it_failed(log: str) -> str:
    if re.search("out of (device )?memory", log, re.IGNORECASE):
        return "ran out of memory"
    errors = re.findall(r"^\S*(?:Error|Exception|isotrain: error): .*", log, re.MULTILINE)
    return f"failed: `{errors[-1][:300]}`" if errors else "ended early, with no message"


def against_aim(measured: str, aim: str, is_met: bool) -> str:
    if not HAS_GPU:
        return f"The aim on one H100 is {aim}. The rehearsal's {measured} has no bearing on it."
    verdict = "reaches" if is_met else "falls short of"
    return f"**Measured: {measured}.** This {verdict} the aim, which on one H100 is {aim}."


def ours(count: int, **more: Any) -> Contender:
    return Contender(f"isotrain, micro-batches of {count}", rows(count, torch_compile__enable=True, **more))


def rivals() -> list[Contender]:
    """Settings to find the other trainer's fastest among. Compiling comes last, as it may not end in time."""
    eight, four = {"per_device_train_batch_size": 8}, {"per_device_train_batch_size": 4}
    try:
        from trl import SFTTrainer  # noqa: F401
    except Exception as error:  # it may be there, and not suit the machine's other packages
        print(f"TRL can't be imported ({' '.join(str(error).split())[:200]}), so a plain loop stands in for it.\n")
        return [
            Contender("transformers, 8 rows a forward", eight),
            Contender("transformers, 4 rows a forward", four),
            Contender("transformers, 8 rows, compiled blocks", eight | {"torch_compile": True}),
            Contender("transformers, 4 rows, compiled blocks", four | {"torch_compile": True}),
        ]
    settings = {"8 rows a forward": eight, "4 rows a forward": four}
    if HAS_GPU and importlib.util.find_spec("liger_kernel"):
        settings["8 rows, Liger kernels"] = eight | {"use_liger_kernel": True}
    for module, version in (("flash_attn", 2), ("flash_attn_interface", 3)):
        if HAS_GPU and importlib.util.find_spec(module):  # without one, padding_free costs a dense mask over all rows
            flash = {"padding_free": True, "model_init_kwargs": {"attn_implementation": f"flash_attention_{version}"}}
            settings[f"8 rows, padding_free, FlashAttention {version}"] = eight | flash
    settings["8 rows, compiled"] = eight | {"torch_compile": True}
    common = {"gradient_checkpointing": False, "dataloader_num_workers": 1}
    return [Contender(f"TRL, {name}", common | options) for name, options in settings.items()]


def speed(scratch: Path) -> None:
    contenders = rivals()
    bench = Bench("Qwen3-0.6B's shape", QWEN3_SMALL, 8, 2048, scratch)
    isotrain = bench.measure_or_exit(ours(8))
    try:
        for contender in contenders:
            bench.measure(contender)
    finally:  # at the deadline too
        mfu = bench.mfu(isotrain)
        findings = [against_aim(f"{mfu:.1%} MFU", "45% MFU", mfu >= 0.45)]
        fastest = min(bench.measured[1:], key=lambda x: x.seconds, default=None)
        if fastest:
            ratio = fastest.seconds / isotrain.seconds
            findings.append(f"The fastest of the others that finished is {fastest.name}.")
            findings.append(against_aim(f"{ratio:.2f} times that speed", "1.5 times TRL at its fastest", ratio >= 1.5))
        bench.conclude(*findings)
    if not fastest:
        sys.exit("No other trainer finished, so there is nothing to compare with.")


def blocks(scratch: Path) -> None:
    bench = Bench("Qwen3-8B's blocks", QWEN3_8B_BLOCKS, 2, 4096, scratch)
    mfu = bench.mfu(bench.measure_or_exit(ours(2)))
    bench.conclude(against_aim(f"{mfu:.1%} MFU", "55% MFU", mfu >= 0.55))


def small(scratch: Path) -> None:
    bench = Bench("Qwen3-0.6B's shape under train.pad_to_length", QWEN3_SMALL, 8, 2048, scratch)
    padded = ours(1, pad_to_length=True)
    plain = bench.measure_or_exit(padded)
    graphs = {"TORCHINDUCTOR_CUDAGRAPHS": "1"}
    graphed = bench.measure(Contender(f"{padded.name}, CUDA graphs", padded.options, environment=graphs))
    if not graphed:
        bench.conclude("CUDA graphs can't be used as things are.")
        return
    replays, ratio = graphed.run.results[-1]["graph_replays"], plain.seconds / graphed.seconds
    if replays:
        bench.conclude(f"CUDA graphs give {ratio:.2f} times the speed, with {replays} replays in the last step.")
    else:
        bench.conclude("CUDA graphs were asked for, but none was replayed, so both rows measure the same thing.")


def bitwise(scratch: Path) -> None:
    bench = Bench("Qwen3-0.6B's shape", QWEN3_SMALL, 8, 2048, scratch)
    plain = bench.measure_or_exit(ours(8))
    for key in ("enable_full_determinism", "bitwise"):  # the first shows how much of the cost is torch's kernels'
        slower = bench.measure_or_exit(replace(ours(8, **{key: True}), name=f"isotrain, train.{key}"))
    cost = slower.seconds / plain.seconds - 1
    bench.conclude(against_aim(f"{cost:.1%} more time a step", "under 10% more", cost < 0.1))


def profile(scratch: Path, output: Path) -> None:
    """The trace follows the timed steps and one in which the profiler warms up. One more turn lets it be written."""
    bench = Bench("Qwen3-0.6B's shape", QWEN3_SMALL, 8, 2048, scratch)
    first_traced = WARM_UP_STEPS + TIMED_STEPS + 2
    traced = ours(8, profile__enable=True, profile__start_step=first_traced, profile__steps=TRACED_STEPS)
    measurement = bench.measure_or_exit(traced, more_steps=TRACED_STEPS + 2)
    trace = Path(shutil.copy(measurement.run.folder / "trace.json", output))

    activity = read_activity(json.loads(trace.read_text()), GPU_WORK if HAS_GPU else CPU_WORK)
    busy_seconds = activity.busy / activity.steps / 1e6
    bench.conclude(
        f"In the {activity.steps} steps of {trace.name}, the {'GPU' if HAS_GPU else 'CPU'} was idle for "
        f"**{activity.idle_share:.1%}** of the time.",
        f"A step's {activity.calls.total() / activity.steps:,.0f} kernels kept it busy for {1000 * busy_seconds:.1f} "
        f"ms. The profiler slows the host: without it, a whole step takes {1000 * measurement.seconds:.1f} ms.",
    )
    print(f"\n{top_kernels(activity, 25)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "blocks", "small", "bitwise", "profile"])
    parser.add_argument("output", type=Path, help="the folder for the profile's trace")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "profile":
            profile(Path(folder), options.output)
        else:
            {"speed": speed, "blocks": blocks, "small": small, "bitwise": bitwise}[options.part](Path(folder))
