"""isotrain beside TRL, on the same samples. The trainers stay alive together and take turns, step by step.

python benchmarks/trainers.py DATA_FOLDER [WORKLOAD...]     # SmolLM2-135M-Instruct on real data
python benchmarks/trainers.py DATA_FOLDER chat-fastest --beside OTHER_CHECKOUT
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from gpu_setup import link_isotrain
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_GPU = torch.cuda.is_available()
# Qwen3.5-0.8B at half its width and two thirds of its depth, with the vocabulary of MODEL.
HYBRID = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "tie_word_embeddings": True}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}


class ContenderFailed(SystemExit):
    """A trainer ended before its step did."""


@dataclass
class Contender:
    """A trainer with its settings. The first word of the name says which trainer it is."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    ranks: int = 1
    threads: int = os.cpu_count() or 1
    environment: dict[str, str] = field(default_factory=dict)
    script: Path = Path(__file__).parent / "contender.py"

    @property
    def trainer(self) -> str:
        return self.name.split()[0].removesuffix(",")


def rows(count: int, **more: Any) -> dict[str, Any]:
    return {"train.micro_batch_size": count} | {f"train.{key}".replace("__", "."): x for key, x in more.items()}


def with_bitwise(contender: Contender) -> Contender:
    return replace(contender, name=f"{contender.name}, bitwise", options=contender.options | {"train.bitwise": True})


OURS = Contender("isotrain", rows(4))
SINGLY = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
TRL_FASTEST = Contender("TRL, one sample a forward", SINGLY)
TRL_GROUPS = Contender("TRL, a group a forward", SINGLY | {"per_device_train_batch_size": 8})
TRL_ALLOCATOR = Contender("TRL, the same with our allocator setting", SINGLY | {"allocator": True})
TRL_PACKED = Contender("TRL, packed (padding_free)", {"padding_free": True, "gradient_checkpointing": False})
TRL_PADDED = Contender("TRL, two padded samples a forward", SINGLY | {"per_device_train_batch_size": 2})
TRL_DEFAULT = Contender("TRL, defaults")
ONE_THREAD = Contender("isotrain, one rank of one thread", rows(4), 1, 1)
TWO_RANKS = Contender("isotrain, two sharded ranks", rows(4), 2, 1)
ZERO2 = {"train.accelerator.fsdp_config.reshard_after_forward": False}
RECOMPUTED = rows(4, gradient_checkpointing__enable=True)
# Each is its data, and its contenders. The first is the one that speeds are compared with.
WORKLOADS: dict[str, tuple[str, list[Contender]]] = {
    "chat": ("chat", [TRL_FASTEST, OURS, TRL_ALLOCATOR, Contender("isotrain, one row a forward", rows(1))]),
    "chat-fastest": ("chat", [TRL_FASTEST, OURS]),
    "chat-others": ("chat", [TRL_FASTEST, TRL_DEFAULT, TRL_PACKED]),
    "hybrid": ("chat", [TRL_FASTEST, OURS]),
    "hybrid-others": ("chat", [TRL_FASTEST, TRL_ALLOCATOR, TRL_PADDED]),
    "pretrain": ("text", [TRL_FASTEST, OURS, TRL_ALLOCATOR]),
    "lora": ("chat", [TRL_FASTEST, OURS, TRL_ALLOCATOR]),
    "ranks": ("chat", [ONE_THREAD, TWO_RANKS, Contender("TRL, two ranks", SINGLY, 2, 1)]),
    "ranks-zero2": ("chat", [ONE_THREAD, Contender("isotrain, two ranks, ZeRO-2", rows(4) | ZERO2, 2, 1)]),
    "ranks-packed": ("rows", [ONE_THREAD, TWO_RANKS]),
    "bitwise": ("chat", [ONE_THREAD, with_bitwise(ONE_THREAD), OURS]),
    "bitwise-ranks": ("chat", [TWO_RANKS, with_bitwise(TWO_RANKS)]),
    "options": (
        "chat",
        [
            OURS,
            Contender("isotrain, compiled", rows(4, torch_compile__enable=True)),
            Contender(
                "isotrain, selective recomputation", RECOMPUTED | rows(4, gradient_checkpointing__selective=True)
            ),
            Contender("isotrain, full recomputation", RECOMPUTED),
        ],
    ),
    "dpo": ("pairs", [TRL_FASTEST, Contender("isotrain", rows(2)), TRL_ALLOCATOR]),
    "grpo": (
        "prompts",
        [
            TRL_GROUPS,
            Contender("isotrain", rows(8)),
            Contender(
                "TRL, the same with our allocator setting", TRL_ALLOCATOR.options | {"per_device_train_batch_size": 8}
            ),
            Contender("TRL, two completions a forward", SINGLY | {"per_device_train_batch_size": 2}),
        ],
    ),
    "grpo-fastest": ("prompts", [TRL_GROUPS, Contender("isotrain", rows(8))]),
}


def samples(kind: str, folder: Path, model: str) -> Iterator[dict[str, Any]]:
    """Tokenised by plain transformers. Long ones are passed over, so that no trainer cuts any."""
    names = {"chat": "no_robots_test_messages", "text": "c4_en_1000", "pairs": "orca_dpo_openai_format"}
    names |= {"prompts": "gsm8k_train_first2000", "rows": "c4_en_1000"}
    tokenizer = AutoTokenizer.from_pretrained(model)
    for row in map(json.loads, (folder / f"{names[kind]}.jsonl").read_bytes().splitlines()):
        if kind == "text":
            if len(ids := [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]) <= 1024:
                yield {"input_ids": ids}
        elif kind == "rows":  # all of one length, as packed rows are
            if len(ids := tokenizer.encode(row["text"])) >= 512:
                yield {"input_ids": ids[:512]}
        elif kind == "prompts":
            yield {"prompt": [{"role": "user", "content": row["question"]}]}
        elif kind == "chat":
            ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
            asked = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"])
            if len(ids) <= 512:
                yield {"input_ids": ids, "labels": [-100] * asked + ids[asked:-1] + [-100]}
        else:
            prompt = tokenizer.apply_chat_template(row["input"]["messages"], add_generation_prompt=True, tokenize=False)
            answers = [row[side][0]["content"].strip() for side in ("preferred_output", "non_preferred_output")]
            if max(len(tokenizer.encode(prompt + answer)) for answer in answers) < 1024:
                yield {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}


def save_hybrid(folder: Path) -> str:
    """Its weights are random."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **HYBRID)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def product_rate() -> float:
    """Operations a second in a large matmul, now: the machine's speed drifts."""
    size, device, dtype = (8192, "cuda", torch.bfloat16) if HAS_GPU else (2048, "cpu", torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    (matrix @ matrix)[0, 0].item()
    began = time.perf_counter()
    for _ in range(6):
        (matrix @ matrix)[0, 0].item()
    return 6 * 2 * size**3 / (time.perf_counter() - began)


def other_checkout(tree: Path, like: Contender, scratch: Path) -> Contender:
    """The isotrain of another checkout, with the same settings. Its links come before an installed isotrain."""
    site = Path(tempfile.mkdtemp(dir=scratch))
    link_isotrain(tree, site)
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    question = [sys.executable, "-c", "import isotrain.training as package; print(package.__path__[0])"]
    answer = subprocess.run(question, env=os.environ | path, capture_output=True, text=True).stdout.strip()
    if Path(answer).resolve() != (tree / "training").resolve():
        raise SystemExit(f"--beside takes a checkout of isotrain, and none can be imported from {tree}.")
    script = tree / "benchmarks" / "contender.py"  # its own, which knows its loop
    return replace(like, name=f"{like.name} (in {tree})", environment=like.environment | path, script=script)


class Running:
    """A contender's processes, which take a step whenever they are given a turn."""

    def __init__(self, contender: Contender, job: dict[str, Any], scratch: Path) -> None:
        output = Path(tempfile.mkdtemp(dir=scratch))
        self.name, self.log, self.results = contender.name, output / "log", []
        self.folder = output / "run"
        job = job | {"trainer": contender.trainer, "options": contender.options, "output": str(self.folder)}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": contender.ranks}
        shared |= {"OMP_NUM_THREADS": contender.threads, "LOCAL_WORLD_SIZE": contender.ranks}
        words = [sys.executable, str(contender.script), json.dumps(job)]
        self.processes = []
        for rank in range(contender.ranks):
            own = os.environ | {name: str(x) for name, x in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            if contender.ranks == 1:  # or TRL would wrap its model for nothing
                own = os.environ | {"OMP_NUM_THREADS": str(contender.threads)}
            own |= contender.environment
            with open(self.log, "a") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": log if rank else subprocess.PIPE, "stderr": log}
                self.processes.append(subprocess.Popen(words, env=own, text=True, **pipes))

    def take_turn(self) -> None:
        with suppress(BrokenPipeError):  # it has died, most likely for want of memory
            print(file=self.processes[0].stdin, flush=True)
        with open(self.log, "a", buffering=1) as log:
            for line in self.processes[0].stdout:
                if line.startswith("turn "):
                    self.results.append(json.loads(line.removeprefix("turn ")))
                    return
                log.write(line)
        raise ContenderFailed(f"{self.name} failed:\n{self.log.read_text()[-3000:]}")

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


def race(workload: str, folder: Path, steps: int, scratch: Path, beside: Path | None) -> None:
    kind, contenders = WORKLOADS[workload]
    if beside:
        ours = next((x for x in contenders if x.trainer == "isotrain"), OURS)
        contenders = [*contenders, other_checkout(beside, ours, scratch)]
    batch = {"text": 6, "chat": 8, "rows": 8, "prompts": 2}.get(kind, 4)
    source = samples(kind, folder, MODEL)
    batches = [[next(source) for _ in range(batch)] for _ in range(steps + 1)]
    data = scratch / f"{workload}.jsonl"
    # One more batch follows, since a run's last step does more than the others.
    data.write_text("".join(json.dumps(row) + "\n" for step in [*batches, batches[0]] for row in step))
    model = save_hybrid(scratch / "hybrid") if workload.startswith("hybrid") else MODEL
    job = {"model": model, "data": str(data), "batch": batch, "length": 4096, "lora": workload == "lora"}
    task = {"pairs": "dpo", "prompts": "rl"}.get(kind, "text")
    job |= {"task": task, "lr": 1e-5 if task == "text" else 1e-6}
    runs, rates = [Running(contender, job, scratch) for contender in contenders], []
    try:
        for step in range(steps + 1):  # the first warms up, and is not counted
            for run in runs if step % 2 else runs[::-1]:
                run.take_turn()
                rates += [product_rate()] if step else []
    finally:
        for run in runs:
            run.stop()
    work = batch * steps if task != "text" else sum(len(row["input_ids"]) for step in batches[1:] for row in step)
    report(workload, runs, work, "Tokens" if task == "text" else kind.title(), statistics.median(rates))


def report(workload: str, runs: list[Running], work: int, unit: str, rate: float) -> None:
    flops = max(sum(x.get("flops", 0) for x in run.results[1:]) for run in runs)
    print(f"\n{workload}: {work} {unit.lower()} timed; a matmul runs at {rate / 1e9:.0f} GFLOP/s\n")
    last = "Completion length" if (is_rl := unit == "Prompts") else "Loss gap"
    print(f"| Trainer | {unit}/s | Speed (range over steps) | Of matmul peak | Peak GiB | Data wait | {last} |")
    print("| --- " * 7 + "|")
    for run in runs:
        seconds, first = (sum(x["seconds"] for x in each.results[1:]) for each in (run, runs[0]))
        pairs = list(zip(runs[0].results, run.results, strict=True))
        ratios = [a["seconds"] / b["seconds"] for a, b in pairs[1:]]
        # Each trainer samples its own completions, so in RL their mean length is shown instead.
        gap = 0.0 if is_rl else max(abs(b["loss"] / a["loss"] - 1) for a, b in pairs)
        check = f"{statistics.fmean(x['length'] for x in run.results[1:]):.1f}" if is_rl else f"{gap:.0e}"
        share = f"{flops / seconds / rate:.0%}" if flops and unit == "Tokens" else "-"
        wait = f"{sum(x['waited'] for x in run.results[1:]) / seconds:.2%}" if "waited" in run.results[0] else "-"
        speed = f"{first / seconds:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        memory = run.results[-1]["memory"]
        print(
            f"| {run.name} | {work / seconds:.3g} | {speed} | {share} | {memory:.1f} | {wait} | {check} |", flush=True
        )
        # Each trainer draws its own LoRA matrices, which moves the later losses a little.
        if gap > (2e-2 if HAS_GPU else 1e-3 if workload == "lora" else 1e-4):
            raise SystemExit(f"The losses of {run.name} and {runs[0].name} differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the files that docs/benchmarks.md lists")
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=10 if HAS_GPU else 3)
    parser.add_argument("--beside", type=Path, metavar="FOLDER", help="another checkout, whose isotrain joins in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for chosen in options.workloads or WORKLOADS:
            race(chosen, options.data, options.steps, Path(name), options.beside)
