"""Muon beside AdamW: a small Qwen3 pretrained from scratch, with the same grid of learning rates for both.

python benchmarks/optimizers.py c4_en_1000.jsonl
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from isotrain.common.metrics_file import read_metrics
from isotrain.tasks import train_text

RATES = (1e-3, 3e-3, 1e-2, 3e-2)
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 2048, "head_dim": 32}


def prepare(source: Path, folder: Path) -> None:
    """Hold out a twentieth. The vocabulary is small, or the head would be most of the model."""
    rows = source.read_bytes().splitlines(keepends=True)
    cut = len(rows) * 19 // 20
    (folder / "train.jsonl").write_bytes(b"".join(rows[:cut]))
    (folder / "held_out.jsonl").write_bytes(b"".join(rows[cut:]))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=2048, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((json.loads(row)["text"] for row in rows[:cut]), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    config = {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | SHAPE))


def held_out_loss(folder: Path, optimizer: str, lr: float, steps: int) -> tuple[float, float]:
    settings = {
        "model.config_path": folder,
        "data.train_path": folder / "train.jsonl",
        "data.eval_path": folder / "held_out.jsonl",
        "data.max_seq_len": 256,
        "train.micro_batch_size": 8,
        "train.max_steps": steps,
        "train.precision": "fp32",
        "train.optimizer.type": optimizer,
        "train.optimizer.lr": lr,
        "train.optimizer.lr_warmup_ratio": 0.1,
        "train.optimizer.weight_decay": 0.1,
        "train.checkpoint.output_dir": (run := folder / f"{optimizer}-{lr}"),
        "train.checkpoint.save_steps": 0,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        train_text.main([f"{key}={value}" for key, value in settings.items()])
    lines = read_metrics(run)
    return lines[-1]["eval_loss"], sum(line["step_seconds"] for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with a text column")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.data, Path(scratch))
        print("| Learning rate | AdamW | Muon |\n| --- | --- | --- |")
        for rate in RATES:
            results = [held_out_loss(Path(scratch), name, rate, options.steps) for name in ("adamw", "muon")]
            print(f"| {rate:g} |", *(f"{loss:.3f} ({seconds:.0f} s) |" for loss, seconds in results), flush=True)
