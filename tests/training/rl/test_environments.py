"""Environments: each rollout has its own, as in TRL, on any layout, and none is left open."""

import json
import time

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from isotrain.common.errors import UserError
from isotrain.configs.options.tasks import RLOptions
from isotrain.training.rl.rollout import Rollout
from isotrain.training.rl.tools import Call, Tools, open_environments
from support import ROOT, SAMPLE, assert_same_curve, column, e2e, environments, metrics, timeless, write_jsonl
from support.models import load_plain
from support.ranks import attempt, train
from support.rl import GROUP, completions, function, scripted, train_with

TOKENIZER = AutoTokenizer.from_pretrained(SAMPLE)
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")


def named(name):
    return f"{ROOT / 'tests' / 'support' / 'environments.py'}:{name}"


def turn(*steps):
    calls = [json.dumps({"name": "increment", "arguments": {"step": step}}) for step in steps]
    return [*TOKENIZER.encode("".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) or "Done"), END]


@pytest.mark.parametrize(("name", "ranks"), [("Counter", 1), ("AsyncCounter", 1), e2e("make_counter", 2)])
def test_each_rollout_has_its_own_state(name, ranks, rl, tmp_path):
    rows = [{"question": "Count.", "target": target} for target in (6, 3)]
    changes = {
        "data.train_path": write_jsonl(tmp_path / "rows.jsonl", rows),
        "data.max_seq_len": 2048,
        "rl.environment": named(name),
        "rl.rewards": [named("counts")],
        "rl.reward_weights": [2],
        "rl.num_generations": 3,
        "rl.max_completion_length": 999,
        "train.global_batch_size": 2,
        "train.max_steps": 1,
    }
    scripts = [turn(3) + turn(), turn(3) + turn(3) + turn(), turn(1, 2) + turn()]
    assert "failed to close" not in train_with(scripted, rl | changes, tmp_path / "run", scripts, ranks=ranks)

    rollouts = completions(tmp_path / "run")
    assert column(rollouts, "results") == [["3"], ["3", "6"], ["1", "3"]] * 2
    own = [0.3, 0.6, 0.3] * 2 if name == "AsyncCounter" else [0, 1, 0, 1, 0, 1]
    assert column(rollouts, f"reward_{name}") == own
    assert column(rollouts, "reward") == pytest.approx(np.array(own) + [6, 12, 6] * 2)
    assert ("Count. Reach 6.<|im_end|>" in rollouts[0]["prompt"]) == (name != "AsyncCounter")
    assert max(column(metrics(tmp_path / "run"), "logprob_gap")) < 1e-5


def test_the_model_is_shown_the_tools_that_trl_shows_it():
    counter = environments.Counter()
    schemas = Tools(RLOptions(environment=named("Counter"))).schemas
    assert list(schemas.values()) == [get_json_schema(counter.increment), get_json_schema(counter.rules)]


def run_calls(name, calls_of_each, timeout=5):
    tools = Tools(RLOptions(environment=named(name), tool_timeout_seconds=timeout))
    rollouts = [Rollout(np.array([5]), 9, seed) for seed in range(len(calls_of_each))]
    with open_environments(named(name), rollouts, []):
        owners = [x.environment for x, calls in zip(rollouts, calls_of_each, strict=True) for _ in calls]
        results = tools.run([call for calls in calls_of_each for call in calls], owners)
    return [result.text for result in results], [owner.instance for owner in owners]


def test_async_calls_overlap_between_rollouts_and_keep_their_order_within_one():
    results, objects = run_calls("AsyncCounter", [[Call("increment", {"step": step}) for step in (1, 2, 4)]] * 5)
    assert results == ["1", "3", "7"] * 5 and type(objects[0]).most_running == 5
    assert {instance.count for instance in objects} == {None}


def test_methods_run_in_the_objects_own_thread_and_stop_when_they_are_late():
    calls = [Call("spin", {}), Call("query", {"sql": "select 6 * 7"}), Call("close", {"door": "front"})]
    results, (database, *_) = run_calls("Database", [calls], timeout=0.2)
    assert results == ["Error: spin gave no result within 0.2 seconds", "42", "closed front"]
    spins = database.spins
    time.sleep(0.05)
    assert database.spins == spins > 0


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (2, {}),
        e2e(2, {"train.accelerator.ulysses_size": 2, "rl.algorithm": "rloo", "rl.beta": 0.1}),
        e2e(3, {"train.bitwise": True, "rl.sampling_batch_size": GROUP}),
    ],
)
def test_an_environment_that_writes_random_prompts_gives_one_run_and_resumes_exactly(ranks, more, policy, rl, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"level": level} for level in range(6)])
    settings = rl | more | {"data.train_path": path, "rl.environment": named("Dice")}
    settings["rl.max_completion_length"] = 4
    expected = train(settings | {"train.accelerator.ulysses_size": 1}, tmp_path / "one", task="rl")
    rollouts = completions(tmp_path / "one")
    assert len(set(column(rollouts, "reward_Dice"))) == len(rollouts) == 6 * GROUP
    assert {x["prompt"] for x in rollouts[: 3 * GROUP]} == {
        f"<|im_start|>user\nRoll {number}<|im_end|>\n<|im_start|>assistant\n" for number in (1, 2)
    }
    if not more:  # each completion is learned behind its own prompt
        model, loss = load_plain(policy).eval(), 0
        for rollout in rollouts[: 3 * GROUP]:
            prompt, ids = TOKENIZER.encode(rollout["prompt"]), rollout["ids"]
            logprobs = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            loss -= rollout["advantage"] * logprobs[range(len(ids)), ids].sum() / expected[0]["target_tokens"]
        loss.backward()
        norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters()]).item()
        assert expected[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)

    settings |= {"train.enable_full_determinism": True, "train.checkpoint.save_steps": 1}
    lines = train(settings, tmp_path / "several", ranks, task="rl")
    assert_same_curve(lines, expected, names=("loss", "grad_norm", "reward", "tokens"), atol=1e-6)
    if "train.bitwise" in more:
        assert column(lines, "grad_norm") == column(expected, "grad_norm")
    first = {"train.checkpoint.load_path": tmp_path / "several" / "checkpoints" / "global_step_1"}
    resumed = train(settings | first, tmp_path / "resumed", ranks, task="rl")
    assert timeless(resumed[-1:]) == timeless(lines[1:])
    assert completions(tmp_path / "resumed")[-3 * GROUP :] == completions(tmp_path / "several")[3 * GROUP :]


@pytest.mark.parametrize(
    ("fails", "ranks", "words"),
    [
        ("reset", 2, ["Fragile raised OSError: no sandbox", "environments.py, line"]),
        ("reward", 1, ["Fragile raised ZeroDivisionError"]),
        ("long", 1, ["reset returned", "Raise data.max_seq_len"]),
        ("number", 1, ["reset returned 7"]),
        ("close", 1, []),
    ],
)
def test_every_object_is_closed_whatever_fails(fails, ranks, words, rl, tmp_path):
    (folder := tmp_path / "open").mkdir()
    rows = [{"question": "Go.", "folder": str(folder), "fails": kind} for kind in ("", "", fails, "")]
    changes = {"data.train_path": write_jsonl(tmp_path / "rows.jsonl", rows), "rl.environment": named("Fragile")}
    changes |= {"train.global_batch_size": 2, "train.checkpoint.save_steps": 9}
    outcome = attempt(rl | changes | {"train.checkpoint.output_dir": tmp_path / "run"}, ranks, task="rl")
    assert len((tmp_path / "resets").read_text()) == 4 * GROUP and not list(folder.iterdir())
    if words:
        outcome.assert_refused(*words)
        assert (tmp_path / "run" / "checkpoints" / "global_step_1").exists()
    else:
        assert outcome.status == 0 and "failed to close, with OSError: stuck" in outcome.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [named("Counter")]}, "is a class.*rl.environment"),
        ({"environment": named("Countr")}, "names no class.*Did you mean Counter"),
        ({"environment": "Counter"}, "neither file.py:name nor module:name"),
        ({"environment": named("Static")}, "no reset method"),
        ({"environment": function("constant")}, "raised TypeError"),
        ({"environment": named("Careless")}, "Careless.helper.*underscore"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_class_that_cannot_serve_is_refused(options, words):
    with pytest.raises(UserError, match=words):
        Tools(RLOptions(rewards=["exact_match"], **options))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rl.environment": named("Picky"), "data.max_seq_len": 2048}, ["Picky.reset", "level", "kind, prompt"]),
        ({"rl.environment": named("Unscored"), "rl.rewards": []}, ["no get_reward", "rl.rewards"]),
    ],
    ids=["reset", "reward"],
)
def test_mistakes(changes, words, rl, tmp_path):
    attempt(rl | changes | {"train.checkpoint.output_dir": tmp_path}, task="rl").assert_refused(*words)
