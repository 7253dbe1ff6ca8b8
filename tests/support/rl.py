"""A tiny policy whose completions end at all sorts of lengths, and prompts for it."""

import json
import random

import torch

from isotrain.tasks import train_rl
from isotrain.training.rl import sampler
from support import ROOT, write_jsonl
from support.models import save_tiny_model
from support.reference import base_settings

FUNCTIONS = ROOT / "tests" / "support" / "functions.py"
STOPS = [0, *range(440, 512, 2)]  # listed in the generation config alone, as Gemma's and Phi's are
RATE_0 = {"train.optimizer.lr": 0}  # for a run whose groups are all flat, which would otherwise fail at its end
GROUP, LIMIT, STEPS = 4, 12, 3


def function(name):
    return f"{FUNCTIONS}:{name}"


def save_policy(folder, family="qwen3", **changes):
    save_tiny_model(folder, family, **changes)
    # Sampling must follow the recipe, whatever the model suggests.
    suggested = {"eos_token_id": STOPS, "do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(suggested))
    return folder


def make_prompts(count=3 * STEPS):
    rng, words = random.Random(0), ["the", "capital", "of", "is", "symbol", "for", "gold", "Paris", "z", "12"]
    return [
        {"prompt": " ".join(rng.choices(words, k=rng.randint(1, 9))), "kind": ["varied", "flat", "holes"][at % 3]}
        for at in range(count)
    ]


def rl_settings(policy, folder):
    return base_settings(
        policy,
        write_jsonl(folder / "prompts.jsonl", make_prompts()),
        data__shuffle=False,
        train__global_batch_size=3,
        train__optimizer__lr=5e-4,
        rl__rewards=[function("low_ids")],
        rl__num_generations=GROUP,
        rl__max_completion_length=LIMIT,
        rl__log_prompts=99,
    )


def completions(run):
    return [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]


def scripted(argv, scripts):
    """A run in which the rollouts write these tokens. Their log-probabilities are the model's own."""
    remaining = {}

    def draw(probabilities, generators):
        for generator in generators:
            remaining.setdefault(generator, iter(scripts[len(remaining) % len(scripts)]))
        return torch.tensor([next(remaining[generator]) for generator in generators])

    sampler.draw = draw
    train_rl.main(argv)
