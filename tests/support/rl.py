"""A tiny policy whose completions end at all sorts of lengths, and prompts for it."""

import json
import random
from unittest import mock

import torch

from isotrain.tasks import train_rl
from isotrain.training.rl import sampler
from isotrain.training.rl.built_in import built_in_reward
from support import ROOT, flags, write_jsonl
from support.models import save_tiny_model
from support.ranks import run_pooled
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


def earns(reward, completion, pattern="", **row):
    return built_in_reward(reward, pattern)(completion, row)


def attempt_with(main, settings, folder, *arguments, ranks=1):
    """Runs `main(argv, *arguments)` on long-lived ranks, so it must undo what it patches."""
    argv = flags(settings | {"train.checkpoint.output_dir": folder})
    return run_pooled(ranks, (main.__code__.co_filename, main.__name__), argv, *arguments)


def train_with(main, settings, folder, *arguments, ranks=1):
    """Returns the output of such a run, which must succeed."""
    outcome = attempt_with(main, settings, folder, *arguments, ranks=ranks)
    assert outcome.status == 0, outcome.output
    return outcome.output


def scripted(argv, scripts):
    """A run in which the rollouts write these tokens. Their log-probabilities are the model's own."""
    remaining = {}

    def draw(probabilities, generators):
        for generator in generators:
            remaining.setdefault(generator, iter(scripts[len(remaining) % len(scripts)]))
        return torch.tensor([next(remaining[generator]) for generator in generators])

    with mock.patch.object(sampler, "draw", draw):
        train_rl.main(argv)
