"""The measurements of `make gpu`, printed as Markdown as they come. Without a GPU, the shapes are tiny.

Contenders run one after another, so that each has the whole device.
"""

import argparse
import gzip
import importlib.util
import json
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from gpu_trace import CPU_WORK, GPU_WORK, read_activity, top_kernels
from gpu_workloads import (
    CHAT_LENGTHS,
    QWEN3_5_SMALL,
    QWEN3_8B_BLOCKS,
    QWEN3_SMALL,
    QWEN_7B,
    TINY,
    TINY_HYBRID,
    Shape,
    random_qwen3,
    token_flops,
    write_chats,
)
from trainers import HAS_GPU, Contender, ContenderFailed, Running, product_rate, rows

from isotrain.training.edges.throughput import peak_flops

BEGAN = time.monotonic()
SHRINK = 1 if HAS_GPU else 16  # a rehearsal's lengths are divided by this
PUBLISHED_LORA = 14_110  # tokens/s of LoRA on a 7B model on one H100, the best published figure that we know of
WARM_UP_STEPS, TIMED_STEPS, TRACED_STEPS = (5, 20, 2) if HAS_GPU else (2, 2, 2)
LOSS_TOLERANCE = 2e-2 if HAS_GPU else 1e-4
WORTH_NOTING = re.compile(r"^warning: .*|skipping cudagraph.*", re.MULTILINE)


@dataclass
class Measurement:
    name: str
    run: Running
    seconds: float  # for a step, on average
    speed: float  # in tokens a second


class Bench:
    """A model and its chats, on which each contender makes a row of a table. A step has `batch` packed rows.

    With `chats` it has that many chats instead, which another trainer can be given too.
    """

    def __init__(
        self, title: str, shape: Shape, batch: int, length: int, scratch: Path, chats: int = 0, lora: bool = False
    ) -> None:
        if not HAS_GPU:
            tiny = TINY_HYBRID if shape is QWEN3_5_SMALL else TINY
            title, shape = f"Rehearsal on the CPU. A tiny stand-in for {title}", shape | tiny
        length, lengths = length // SHRINK, [each // SHRINK for each in CHAT_LENGTHS]
        self.scratch, self.flops = scratch, token_flops(shape, lengths, is_frozen=lora)
        self.measured: list[Measurement] = []
        self.notes: list[str] = []

        data = scratch / "chats.jsonl"
        write_chats(data, lengths, 2 * (WARM_UP_STEPS + TIMED_STEPS + 5) * batch * length, shape["vocab_size"])
        self.job = {"model": random_qwen3(scratch / "model", shape), "data": str(data), "task": "text", "lora": lora}
        self.job |= {"batch": chats or batch, "length": length, "lr": 1e-5}
        step = f"{chats} chats" if chats else f"{batch} packed rows of {length:,} tokens"

        known_peak = peak_flops(torch.device("cuda" if HAS_GPU else "cpu"), torch.bfloat16)
        matmul_rate = product_rate()
        torch.cuda.empty_cache()
        self.peak = known_peak or matmul_rate
        basis = f"the data sheet's {known_peak / 1e12:.0f} TFLOP/s" if known_peak else "that, for want of a known peak"
        print(
            f"{title}, with {shape['num_hidden_layers']} layers and a vocabulary of {shape['vocab_size']:,}. "
            f"A step is {step} and one AdamW update of fp32 weights. "
            f"Chats have {min(lengths)} to {max(lengths):,} tokens. "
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
        pairs = list(zip(run.results, first.results, strict=False))
        has_same_batches = all(ours["tokens"] == theirs["tokens"] for ours, theirs in pairs)
        gaps = [abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in pairs]
        if not all(gap <= (LOSS_TOLERANCE if has_same_batches else 0.1) for gap in gaps):
            return self.pass_over(contender, "has losses that differ from the first trainer's, or aren't finite")

        warm_up, timed = run.results[:WARM_UP_STEPS], run.results[WARM_UP_STEPS : WARM_UP_STEPS + TIMED_STEPS]
        times = [result["seconds"] for result in timed]
        speed = sum(result["tokens"] for result in timed) / sum(times)
        measurement = Measurement(contender.name, run, sum(times) / len(times), speed)
        self.measured.append(measurement)
        print(
            f"| {contender.name} | {speed:,.0f} | {self.mfu(measurement):.1%} "
            f"| {1000 * measurement.seconds:.1f} ({1000 * min(times):.1f} to {1000 * max(times):.1f}) "
            f"| {run.results[-1]['memory']:.1f} | {sum(result['seconds'] for result in warm_up):.0f} "
            f"| {f'{max(gaps):.0e}' if has_same_batches else 'other batches'} |"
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
        return self.flops * measurement.speed / (self.peak * len(measurement.run.processes))

    def conclude(self, *findings: str) -> None:
        print("", *self.notes, *(f"- {finding}" for finding in findings), sep="\n")
        self.notes.clear()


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
    options = rows(count, torch_compile__enable=True, **more) | {"data.packing": True}
    return Contender(f"isotrain, micro-batches of {count}", options)


def rivals() -> list[Contender]:
    """Settings to find the other trainer's fastest among, the likeliest first, since time may not allow them all."""
    padded = {"per_device_train_batch_size": 8}
    try:
        from trl import SFTTrainer  # noqa: F401
    except Exception as error:  # it may be there, and not suit the machine's other packages
        print(f"TRL can't be imported ({' '.join(str(error).split())[:200]}), so a plain loop stands in for it.\n")
        return [
            Contender("transformers, 8 padded chats a forward", padded),
            Contender("transformers, the same with compiled blocks", padded | {"torch_compile": True}),
        ]

    def packed(count: int, attention: str = "sdpa") -> dict[str, Any]:
        options = {"packing": True, "rows_a_step": 8, "per_device_train_batch_size": count}
        return options | {"model_init_kwargs": {"attn_implementation": attention}}

    has_liger = HAS_GPU and importlib.util.find_spec("liger_kernel")
    liger, with_liger = ({"use_liger_kernel": True}, ", Liger") if has_liger else ({}, "")
    settings = {}
    for module, version in (("flash_attn_interface", 3), ("flash_attn", 2)):
        if HAS_GPU and importlib.util.find_spec(module):
            settings[f"8 packed rows, FlashAttention {version}{with_liger}"] = (
                packed(8, f"flash_attention_{version}") | liger
            )
    settings[f"2 packed rows a forward{with_liger}"] = packed(2) | liger  # SDPA has a dense mask over all of them
    settings[f"8 padded chats a forward{with_liger}"] = padded | liger
    if HAS_GPU:
        settings[f"8 packed rows, FlexAttention{with_liger}"] = packed(8, "flex_attention") | liger
    settings[f"4 packed rows a forward{with_liger}"] = packed(4) | liger
    settings["2 packed rows a forward, compiled"] = packed(2) | {"torch_compile": True}
    common = {"gradient_checkpointing": False, "dataloader_num_workers": 1}
    return [Contender(f"TRL, {name}", common | options) for name, options in settings.items()]


def speed(scratch: Path, seconds: float) -> None:
    """The other trainer's settings are tried in turn, and none but the first is begun after `seconds`."""
    contenders = rivals()
    bench = Bench("Qwen3-0.6B's shape", QWEN3_SMALL, 8, 2048, scratch, chats=48)
    isotrain = bench.measure_or_exit(Contender("isotrain", rows(48, torch_compile__enable=True)))
    try:
        for contender in contenders:
            if len(bench.measured) > 1 and time.monotonic() - BEGAN > seconds:
                bench.pass_over(contender, "was not tried, for lack of time. `make gpu PARTS=speed` has more")
            else:
                bench.measure(contender)
    finally:  # at the deadline too
        mfu = bench.mfu(isotrain)
        findings = [against_aim(f"{mfu:.1%} MFU", "45% MFU", mfu >= 0.45)]
        fastest = max(bench.measured[1:], key=lambda x: x.speed, default=None)
        if fastest:
            ratio = isotrain.speed / fastest.speed
            findings.append(f"The fastest of the others that finished is {fastest.name}.")
            findings.append(against_aim(f"{ratio:.2f} times that speed", "twice TRL at its fastest", ratio >= 2))
        bench.conclude(*findings)
    if not fastest:
        sys.exit("No other trainer finished, so there is nothing to compare with.")


def commands(scratch: Path) -> None:
    """The scripts in tests/e2e, after their recipe without determinism. Only several GPUs have anything to reshard."""
    ranks = max(size for size in (1, 2, 4, 8) if size <= torch.cuda.device_count()) if HAS_GPU else 2
    bench = Bench(f"configs/text/qwen3.yaml on {ranks} rank(s): Qwen3-0.6B's shape", QWEN3_SMALL, 8, 2048, scratch)
    bench.job["recipe"] = ["configs/text/qwen3.yaml"]
    recipe = {"data.packing": True, "train.torch_compile.enable": True, "train.optimizer.lr_warmup_ratio": 0}
    recipe["data.chat_template"] = "null"  # the chats are tokens already
    deterministic = recipe | {"train.enable_full_determinism": True}
    kept = {f"train.accelerator.fsdp_config.reshard_after_{part}": False for part in ("forward", "backward")}
    plain = bench.measure_or_exit(Contender("isotrain, not deterministic", recipe, ranks))
    cost = plain.speed / bench.measure_or_exit(Contender("isotrain, sft.sh", deterministic, ranks)).speed - 1
    try:
        bench.measure_or_exit(Contender("isotrain, sft_no_reshard.sh", deterministic | kept, ranks))
        bench.measure_or_exit(
            Contender("isotrain, sft_padded.sh", deterministic | {"train.pad_to_length": True}, ranks)
        )
    finally:
        bench.conclude(against_aim(f"{cost:.1%} more time for determinism", "under 10% more", cost < 0.1))


def blocks(scratch: Path) -> None:
    bench = Bench("Qwen3-8B's blocks", QWEN3_8B_BLOCKS, 2, 4096, scratch)
    mfu = bench.mfu(bench.measure_or_exit(ours(2)))
    bench.conclude(against_aim(f"{mfu:.1%} MFU", "55% MFU", mfu >= 0.55))


def lora(scratch: Path) -> None:
    bench = Bench("LoRA of rank 16 on Qwen2.5-7B's sizes", QWEN_7B, 4, 2048, scratch, lora=True)
    speed = bench.measure_or_exit(ours(2)).speed
    aim = f"the best published figure, {PUBLISHED_LORA:,} tokens/s"
    bench.conclude(against_aim(f"{speed:,.0f} tokens/s", aim, speed >= PUBLISHED_LORA))


def hybrid(scratch: Path) -> None:
    """TRL doesn't pack here, since it has no check that documents stay apart."""
    bench = Bench("Qwen3.5-0.8B's shape", QWEN3_5_SMALL, 8, 2048, scratch, chats=48)
    isotrain = bench.measure_or_exit(Contender("isotrain", rows(24, torch_compile__enable=True)))
    padded = bench.measure(next(contender for contender in rivals() if "padded" in contender.name))
    findings = [re.search("Attention: .*", isotrain.run.log.read_text())[0]]
    if padded:
        ratio = isotrain.speed / padded.speed
        findings.append(
            against_aim(f"{ratio:.2f} times the speed of padded chats", "twice TRL at that setting", ratio >= 2)
        )
    bench.conclude(*findings)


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
    events, trace = (measurement.run.folder / "trace.json").read_bytes(), output / "trace.json.gz"
    trace.write_bytes(gzip.compress(events))

    activity = read_activity(json.loads(events), GPU_WORK if HAS_GPU else CPU_WORK)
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
    parts = {part.__name__: part for part in (speed, commands, blocks, lora, profile, small, bitwise, hybrid)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("output", type=Path, help="the folder for the profile's trace")
    options = parser.parse_args()
    seconds = float(os.environ.get("DEADLINE_SECONDS", "inf")) - 60  # which is enough for most of TRL's settings
    more = {"speed": [seconds], "profile": [options.output]}.get(options.part, [])
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), *more)
