"""Does reward rise? SmolLM2-135M-Instruct learns to give sums and to call a tool, and a small model a game.

python benchmarks/learning.py OUTPUT_FOLDER [grpo] [rloo] [tool] [game] [teacher]
"""

import json
import math
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from isotrain.common.metrics_file import read_metrics
from isotrain.common.options.named_code import load_function
from isotrain.common.user_code import locate
from isotrain.configs.options.tasks import RLOptions
from isotrain.training.rl.tools import Tools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = f"{Path(__file__).with_name('functions.py')}:multiply"
GAME = "configs/sample/guessing.py:Guessing"
STEPS = 16


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(task: str, folder: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    settings = {"model.model_path": MODEL, "train.precision": "fp32", "train.checkpoint.save_steps": 0} | settings
    settings = {"train.checkpoint.output_dir": folder, "train.optimizer.lr_decay_style": "constant"} | settings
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


def careless_game(rng: random.Random) -> list[dict[str, Any]]:
    """Plays by guessing at random among the numbers that the hints leave."""
    game = load_function("rl.environment", GAME)()
    messages: list[dict[str, Any]] = [{"role": "user", "content": game.reset(secret=rng.randint(1, 7))}]
    low, high = 1, 7
    while not game.is_won and game.tries < 3:
        number = rng.randint(low, high)
        hint = game.guess(number)
        low, high = (number + 1, high) if hint == "higher" else (low, number - 1)
        messages.append({"role": "assistant", "tool_calls": [{"name": "guess", "arguments": {"number": number}}]})
        messages.append({"role": "tool", "content": hint})
    return [*messages, {"role": "assistant", "content": "Done."}]


def game(output: Path) -> list[dict[str, Any]]:
    """A model of two layers starts from random weights, learns the moves by SFT, and then learns to win."""
    rng, tools = random.Random(0), list(Tools(RLOptions(environment=GAME)).schemas.values())
    chats = [{"messages": careless_game(rng), "tools": tools} for _ in range(8000)]
    settings = {"model.model_path": "null", "model.config_path": locate("configs/sample"), "data.max_seq_len": 1024}
    settings |= {"data.train_path": write(output / "games.jsonl", chats), "data.packing": False}
    settings |= {"train.global_batch_size": 8, "train.micro_batch_size": 8, "train.optimizer.type": "muon"}
    settings |= {"train.optimizer.lr": 5e-3, "train.optimizer.lr_decay_style": "wsd"}
    run("text", output / "moves", settings | {"train.optimizer.lr_warmup_steps": 20})

    settings = {"model.model_path": output / "moves" / "model", "rl.environment": GAME, "data.max_seq_len": 1024}
    settings |= {"data.train_path": "configs/sample/secrets.jsonl", "train.global_batch_size": 7}
    settings |= {"rl.num_generations": 16, "rl.sampling_batch_size": 112, "train.micro_batch_size": 16}
    return run("rl", output / "game", settings | {"train.max_steps": 160, "train.optimizer.lr": 3e-4})


def teacher(output: Path) -> list[dict[str, Any]]:
    """The base model learns from the instruction-tuned one, on its own answers, with no reward."""
    rows = [{"question": f"What is {a} + {b}?"} for a, b in pairs(1, 20, 4 * STEPS)]
    settings = {"model.model_path": MODEL.removesuffix("-Instruct"), "model.tokenizer_path": MODEL}
    settings |= {"data.train_path": write(output / "questions.jsonl", rows), "train.global_batch_size": 4}
    settings |= {"rl.teacher_path": MODEL, "rl.num_generations": 4, "rl.max_completion_length": 24}
    return run("rl", output / "teacher", settings | {"train.optimizer.lr": 1e-5})


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    (root := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    experiments = {"tool": products, "game": game, "teacher": teacher}
    for name in sys.argv[2:] or ["grpo", "rloo", *experiments]:
        lines = experiments[name](root) if name in experiments else sums(root, name)
        size = math.ceil(len(lines) / 4)
        for metric in (metric for metric in ("reward", "tool_calls", "teacher_kl") if metric in lines[0]):
            means = [statistics.fmean(x[metric] for x in lines[at : at + size]) for at in range(0, len(lines), size)]
            print(f"{name}, mean {metric} over each {size} steps:", *(f"{mean:.2f}" for mean in means), flush=True)
