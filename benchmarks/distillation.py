"""Does a student come nearer to its teacher? SmolLM2-135M learns from SmolLM2-360M-Instruct, on chats.

python benchmarks/distillation.py CHATS.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path

from learning import run, write

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT_CHATS, STEPS = 24, 24

if __name__ == "__main__":
    chats = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {
            "model.model_path": "HuggingFaceTB/SmolLM2-135M",
            "model.tokenizer_path": TEACHER,  # for its chat template
            "distill.teacher_path": TEACHER,
            "data.train_path": write(folder / "train.jsonl", chats[HELD_OUT_CHATS:]),
            "data.eval_path": write(folder / "held_out.jsonl", chats[:HELD_OUT_CHATS]),
            "data.max_seq_len": 512,
            "train.global_batch_size": 2,
            "train.micro_batch_size": 2,
            "train.checkpoint.save_hf_weights": False,
        }
        runs = {
            "before": {"train.max_steps": 1, "train.optimizer.lr": 0},
            "after": {"train.max_steps": STEPS, "train.optimizer.lr": 1e-4, "train.optimizer.lr_warmup_steps": 2},
        }
        for name, changes in runs.items():
            line = run("distill", folder / name, settings | changes)[-1]
            print(
                f"{name}: held-out KL {line['eval_teacher_kl']:.4f}, cross-entropy {line['eval_cross_entropy']:.4f}, "
                f"peak memory {line['peak_memory_gib']:.1f} GiB"
            )
