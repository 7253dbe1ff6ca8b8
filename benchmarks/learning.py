"""Does reward rise? SmolLM2-135M-Instruct learns to give sums, and to call a tool for products.

python benchmarks/learning.py OUTPUT_FOLDER [grpo] [rloo] [tool]
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from isotrain.configs.metrics_file import read_metrics
from isotrain.configs.schema import RLOptions
from isotrain.training.rl.tools import Tools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = f"{Path(__file__).with_name('functions.py')}:multiply"
STEPS = 16


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(task: str, folder: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    settings = {"model.model_path": MODEL, "train.precision": "fp32", "train.checkpoint.save_steps": 0} | settings
    settings |= {"train.checkpoint.output_dir": folder, "train.optimizer.lr_decay_style": "constant"}
    words = [sys.executable, "-m", f"isotrain.tasks.train_{task}", *(f"{k}={v}" for k, v in settings.items())]
    subprocess.run(words, check=True, timeout=3600, stdout=sys.stderr)
    return read_metrics(folder)


def pairs(low: int, high: int, count: int) -> list[tuple[int, int]]:
    """No pair comes twice, so each step's reward is that of questions the model has not seen."""
    return random.Random(0).sample([(a, b) for a in range(low, high) for b in range(low, high)], count)


def sums(output: Path, algorithm: str) -> list[dict[str, Any]]:
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs(1, 20, 4 * STEPS)]
    settings = {"data.train_path": write(output / "sums.jsonl", rows), "train.global_batch_size": 4}
    settings |= {"rl.algorithm": algorithm, "rl.rewards": "numeric_answer", "rl.max_completion_length": 14}
    return run("rl", output / algorithm, settings | {"train.optimizer.lr": 1e-5})


def products(output: Path) -> list[dict[str, Any]]:
    """In the SFT data, one answer in three calls the tool. The others just state the product, which it can't learn."""
    questions = [
        {"question": f"What is {a} times {b}?", "answer": a * b, "a": a, "b": b} for a, b in pairs(12, 100, 99)
    ]
    tools, chats = list(Tools(RLOptions(rewards=["numeric_answer"], tools=[TOOL])).schemas.values()), []
    for number, row in enumerate(questions[:48]):
        call = {"name": "multiply", "arguments": {"a": row["a"], "b": row["b"]}}
        calling = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(row["answer"])}]
        answer = {"role": "assistant", "content": f"It is {row['answer']}."}
        messages = [{"role": "user", "content": row["question"]}, *([] if number % 3 else calling), answer]
        chats.append({"messages": messages, "tools": tools})
    settings = {"data.train_path": write(output / "chats.jsonl", chats), "data.chat_template": "chatml"}
    settings |= {"data.packing": False, "data.shuffle": False, "train.global_batch_size": 3, "train.optimizer.lr": 2e-4}
    run("text", output / "warm-up", settings | {"train.micro_batch_size": 3})

    settings = {"data.train_path": write(output / "products.jsonl", questions[48:][: 2 * STEPS])}
    settings |= {"model.model_path": output / "warm-up" / "model", "train.global_batch_size": 2}
    settings |= {"rl.rewards": "numeric_answer", "rl.tools": TOOL, "rl.max_completion_length": 96}
    return run("rl", output / "tool", settings | {"train.optimizer.lr": 3e-6})


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    (root := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or ["grpo", "rloo", "tool"]:
        lines = products(root) if name == "tool" else sums(root, name)
        for metric in (metric for metric in ("reward", "tool_calls") if metric in lines[0]):
            means = [statistics.fmean(line[metric] for line in lines[at : at + 4]) for at in range(0, len(lines), 4)]
            print(f"{name}, mean {metric} over each four steps:", *(f"{mean:.2f}" for mean in means), flush=True)
