"""Counts how often RL's sampler makes the host wait, in a whole step of a tiny model."""

from dry.launch import dry_run
from support import metrics
from support.models import save_tiny_model
from support.rl import completions, rl_settings

LENGTH = 128
LEAST_TOKENS_A_WAIT = 8


def waits_in_a_step(folder, family="qwen3", ranks=1):
    """Returns the host waits of the second step, with its longest completion's tokens, and all that it sampled."""
    settings = rl_settings(save_tiny_model(folder / "policy", family), folder) | {
        "rl.max_completion_length": LENGTH,
        "data.max_seq_len": 2 * LENGTH,
        "train.max_steps": 3,
        "train.precision": "bf16",
        "train.torch_compile.enable": False,
        "train.checkpoint.output_dir": folder / "run",
        "train.checkpoint.save_hf_weights": False,
    }
    run = dry_run(settings, ranks, "rl")
    assert run.status == 0 and not run.faults(), run.output + run.summary()
    line = metrics(folder / "run")[1]
    assert line["logprob_gap"] < 0.1, line
    longest = max(len(rollout["ids"]) for rollout in completions(folder / "run") if rollout["step"] == 2)
    return run.costs_of_step(2)[0], longest, line["target_tokens"]
