"""What `make gpu` trains, with no download: real models' shapes with random weights, and chats of real lengths."""

import gc
import json
import random
from pathlib import Path
from typing import Any

import torch
from trainers import HAS_GPU
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from isotrain.common.user_code import locate

Shape = dict[str, Any]

QWEN3_SMALL = {  # Qwen3-0.6B
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_8B_BLOCKS = QWEN3_SMALL | {
    "vocab_size": 4096,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN_7B = QWEN3_SMALL | {  # the sizes of Qwen2.5-7B
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
QWEN3_5_SMALL = QWEN3_SMALL | {  # Qwen3.5-0.8B, in which three layers of four are recurrent
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 16}
TINY_HYBRID = TINY | {"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}

# Every second percentile of the lengths of No Robots' 500 test chats, in SmolLM2's tokens, and the answers' share.
CHAT_LENGTHS = [87, 101, 112, 119, 121, 131, 137, 145, 152, 159, 168, 174, 184, 189, 196, 204, 213, 222, 232, 239]
CHAT_LENGTHS += [244, 250, 257, 265, 276, 289, 299, 312, 321, 330, 339, 348, 361, 371, 387, 397, 408, 436, 456, 485]
CHAT_LENGTHS += [505, 527, 549, 584, 613, 656, 734, 800, 871, 1597]
ANSWER_SHARE = 0.56


def random_qwen3(folder: Path, shape: Shape) -> str:
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).save_pretrained(folder)
    gc.collect()
    torch.cuda.empty_cache()  # the contenders need the memory
    AutoTokenizer.from_pretrained(locate("configs/sample")).save_pretrained(folder)
    return str(folder)


def write_chats(path: Path, lengths: list[int], tokens: int, vocab_size: int) -> None:
    """Random tokens, of which each chat's last are learned. Every 50 chats have each of the lengths once."""
    rng = random.Random(0)
    with open(path, "w") as file:
        for _ in range(tokens // sum(lengths) + 1):
            for length in rng.sample(lengths, len(lengths)):
                ids, prompt = rng.choices(range(3, vocab_size), k=length), length - round(ANSWER_SHARE * length)
                print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)


def token_flops(shape: Shape, lengths: list[int], is_frozen: bool) -> float:
    """The operations that a token needs on average, whoever trains: causal attention, and a head for answers only.

    A frozen weight needs no gradient, and adapters and recurrences are left out.
    """
    hidden, layers, per_weight = shape["hidden_size"], shape["num_hidden_layers"], 4 if is_frozen else 6
    attention_layers = layers // 4 if shape["model_type"] == "qwen3_5_text" else layers
    query_width = shape["num_attention_heads"] * shape["head_dim"]
    key_width = shape["num_key_value_heads"] * shape["head_dim"]
    weights = hidden * (2 * query_width + 2 * key_width) * attention_layers
    weights += hidden * 3 * shape["intermediate_size"] * layers
    if attention_layers < layers:  # a gate on attention, and each mixer's five matrices
        widths = [shape[f"linear_num_{x}_heads"] * shape[f"linear_{x}_head_dim"] for x in ("key", "value")]
        weights += hidden * (
            query_width * attention_layers + (2 * widths[0] + 3 * widths[1]) * (layers - attention_layers)
        )
    keys_seen = sum(length * (length + 1) / 2 for length in lengths) / sum(lengths)
    head_weights = hidden * shape["vocab_size"] * ANSWER_SHARE
    return per_weight * (weights + head_weights) + 12 * query_width * attention_layers * keys_seen
