"""Writes configs/sample/: generated chats, pairs and prompts, and a tiny Qwen3 config with a tokenizer for them."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FOLDER = Path(__file__).resolve().parents[1] / "configs" / "sample"
CAPITALS = """France Paris, Japan Tokyo, Kenya Nairobi, Peru Lima, Canada Ottawa, Egypt Cairo, Norway Oslo, Italy Rome,
Spain Madrid, Ghana Accra, Chile Santiago, Nepal Kathmandu, Poland Warsaw, Cuba Havana, Greece Athens, Ireland Dublin,
Portugal Lisbon, Thailand Bangkok, Austria Vienna, Finland Helsinki, Hungary Budapest, Morocco Rabat, Vietnam Hanoi,
Sweden Stockholm, Senegal Dakar, Jordan Amman, Latvia Riga, Ecuador Quito, Australia Canberra, Germany Berlin"""
SYMBOLS = """gold Au, iron Fe, silver Ag, copper Cu, sodium Na, lead Pb, tin Sn, neon Ne, zinc Zn, helium He,
calcium Ca, nickel Ni, argon Ar, cobalt Co, lithium Li, silicon Si, mercury Hg, chlorine Cl, platinum Pt, radon Rn"""
TOPICS = [
    (CAPITALS, "the capital of {}", "From the atlas: the capital of {} is {}."),
    (SYMBOLS, "the symbol for {}", "From the periodic table: the symbol for {} is {}."),
]
QUESTIONS = ["What is {}?", "Tell me {}.", "Do you know {}?", "I forgot {}.", "Please name {}.", "Quick: {}?"]


def write_jsonl(name: str, rows: list[dict[str, Any]]) -> None:
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def chat_row(question: str, answer: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def write_chats() -> list[str]:
    """Writes the data files, and returns the training chats as text for the tokenizer to learn from."""
    rng = random.Random(0)
    train = []
    validation = []
    pairs = []
    for facts, subject, answer in TOPICS:
        known = [fact.split() for fact in facts.split(",")]
        for index, (name, value) in enumerate(known):
            _, wrong_value = known[(index + 1) % len(known)]
            questions = [question.format(subject.format(name)) for question in QUESTIONS]
            chosen = answer.format(name, value)
            pairs.append({"question": questions[0], "chosen": chosen, "rejected": answer.format(name, wrong_value)})
            chats = [(question, chosen) for question in questions]
            if rng.random() < 0.5:  # half of the facts have one wording held out
                validation.append(chats.pop(rng.randrange(1, len(chats))))
            train += chats
    write_jsonl("pairs.jsonl", pairs)
    write_jsonl("prompts.jsonl", [{"question": pair["question"], "answer": pair["chosen"]} for pair in pairs])
    write_jsonl("train.jsonl", [chat_row(*chat) for chat in train])
    write_jsonl("validation.jsonl", [chat_row(*chat) for chat in validation])
    return [f"user\n{question}assistant\n{answer}" for question, answer in train]


def write_model(texts: list[str]) -> None:
    """Trains a small BPE tokenizer on `texts`, and writes it with the config of a tiny model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=512, special_tokens=special, initial_alphabet=alphabet)
    )
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0]},
        "config.json": {"model_type": "qwen3", **shape, **heads, "tie_word_embeddings": True, "eos_token_id": 0},
    }
    for name, content in files.items():
        (FOLDER / name).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    write_model(write_chats())
