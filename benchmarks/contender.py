"""One trainer in the side-by-side benchmark. It takes a step each time trainers.py gives it the turn."""

import functools
import importlib
import json
import os
import runpy
import signal
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from isotrain.parallel.edges.process import keep_freed_memory
from isotrain.training.edges.throughput import peak_memory_gib

IS_MAIN = os.environ.get("RANK", "0") == "0"
TIMEOUT_SECONDS = 1800
SAMPLING = {"num_generations": 8, "max_completion_length": 64}
REWARD = os.path.join(os.path.dirname(__file__), "functions.py")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Turns:
    def __init__(self) -> None:
        self.wait()  # even to start, since two trainers at once slow each other tenfold

    def end(self, loss: float, **more: float) -> None:
        """Report the step that just ended, and wait. Nothing of this is timed."""
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        result = {"loss": loss, "seconds": time.perf_counter() - self.began, "memory": peak_memory_gib(DEVICE)}
        if IS_MAIN:
            print("\nturn", json.dumps(result | more), flush=True)
        self.wait()

    def wait(self) -> None:
        if IS_MAIN:
            sys.stdin.readline()
        if dist.is_initialized():
            dist.barrier()
        self.began = time.perf_counter()


def run_isotrain(job: dict[str, Any], turns: Turns) -> None:
    """Ends a turn where the loop has logged a step."""
    from isotrain.training.loop import Training

    end_step, replay = Training.end_step, torch.cuda.CUDAGraph.replay
    notes = {"graph_replays": 0}

    def counted_replay(graph: torch.cuda.CUDAGraph) -> None:
        notes["graph_replays"] += 1
        replay(graph)

    def reported_end(training: Any, step: Any, updates: list[dict[str, Any]]) -> None:
        end_step(training, step, updates)
        data = step.data
        flops = torch.tensor(sum(map(training.end.speedometer.flops.of, data.updates[0])), dtype=torch.float64)
        dist.all_reduce(flops)
        notes["flops"] = flops.item()
        loss, length = updates[0]["loss"], updates[0].get("completion_length", 0)
        turns.end(loss, tokens=data.totals["tokens"], waited=data.waited_seconds, length=length, **notes)
        notes["graph_replays"] = 0

    Training.end_step = reported_end
    torch.cuda.CUDAGraph.replay = counted_replay  # asked for CUDA graphs, the compiler may still go without
    settings = {
        "model.model_path": job["model"],
        "model.lora.enable": job["lora"],
        "data.train_path": job["data"],
        "data.max_seq_len": job["length"],
        "data.packing": False,  # so that a step's samples are the file's; a micro-batch is laid out as a packed row
        "data.shuffle": False,
        "train.global_batch_size": job["batch"],
        "train.precision": "bf16" if DEVICE.type == "cuda" else "fp32",
        "train.optimizer.lr": job["lr"],
        "train.optimizer.lr_decay_style": "constant",
        "train.checkpoint.output_dir": job["output"],
        "train.checkpoint.save_steps": 0,
        "train.checkpoint.save_hf_weights": False,
    }
    if job["task"] == "rl":
        settings |= {f"rl.{name}": value for name, value in SAMPLING.items()} | {"rl.rewards": f"{REWARD}:by_place"}
    script = importlib.import_module(f"isotrain.tasks.train_{job['task']}")
    script.main(job.get("recipe", []) + [f"{k}={v}" for k, v in (settings | job["options"]).items()])


def run_trl(job: dict[str, Any], turns: Turns) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class Report(transformers.TrainerCallback):
        tokens_so_far = 0

        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
            if "loss" in logs:
                total = float(logs.get("num_tokens", 0))
                tokens, self.tokens_so_far = total - self.tokens_so_far, total
                turns.end(float(logs["loss"]), tokens=tokens, length=float(logs.get("completions/mean_length", 0)))

    options = job["options"]
    if options.pop("allocator", False):
        keep_freed_memory()
    model_options = options.pop("model_init_kwargs", {})
    is_rl = job["task"] == "rl"
    batch = options.pop("rows_a_step", job["batch"])
    each = batch * (SAMPLING["num_generations"] if is_rl else 1) // int(os.environ.get("WORLD_SIZE", 1))
    size = min(each, options.pop("per_device_train_batch_size", each))
    kind, trainer = {
        "text": (trl.SFTConfig, trl.SFTTrainer),
        "dpo": (trl.DPOConfig, trl.DPOTrainer),
        "rl": (trl.GRPOConfig, functools.partial(trl.GRPOTrainer, reward_funcs=runpy.run_path(REWARD)["by_place"])),
    }[job["task"]]
    options |= (
        SAMPLING | {"shuffle_dataset": False}
        if is_rl
        else {"max_length": job["length"] if options.get("packing") else None}
    )
    config = kind(
        job["output"],
        per_device_train_batch_size=size,
        gradient_accumulation_steps=each // size,
        num_train_epochs=1,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        bf16=DEVICE.type == "cuda",
        use_cpu=DEVICE.type == "cpu",
        train_sampling_strategy="sequential",
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        model_init_kwargs={"dtype": torch.float32} | model_options,
        **options,
    )
    with open(job["data"]) as lines:
        rows = datasets.Dataset.from_list([json.loads(line) for line in lines])
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job["lora"] else None
    trainer(job["model"], args=config, train_dataset=rows, peft_config=adapter, callbacks=[Report()]).train()


def run_transformers(job: dict[str, Any], turns: Turns) -> None:
    """A plain loop over padded rows, which stands in for TRL where that can't be imported."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).to(DEVICE).train()
    if job["options"].get("torch_compile"):
        for block in model.model.layers:
            block.compile()
    optimizer = torch.optim.AdamW(model.parameters(), job["lr"], betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    with open(job["data"]) as lines:
        rows = [json.loads(line) for line in lines]

    def padded(part: list[dict[str, Any]], column: str, filler: int) -> torch.Tensor:
        columns = [torch.tensor(row[column]) for row in part]
        return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True, padding_value=filler).to(DEVICE)

    size = job["options"]["per_device_train_batch_size"]
    for first in range(0, len(rows), job["batch"]):
        batch = rows[first : first + job["batch"]]
        targets = sum(len(row["labels"]) - row["labels"].count(-100) for row in batch)
        step_loss = torch.zeros((), device=DEVICE)
        for part in (batch[start : start + size] for start in range(0, len(batch), size)):
            ids, labels = padded(part, "input_ids", 0), padded(part, "labels", -100)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
                loss = model(input_ids=ids, labels=labels, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            step_loss += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.end(step_loss.item(), tokens=sum(len(row["input_ids"]) for row in batch))


TRAINERS = {"isotrain": run_isotrain, "TRL": run_trl, "transformers": run_transformers}

if __name__ == "__main__":
    signal.alarm(TIMEOUT_SECONDS)
    description = json.loads(sys.argv[1])
    TRAINERS[description["trainer"]](description, Turns())
