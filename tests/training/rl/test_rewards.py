"""Prompts as users have them, what reward functions are given, and what they may return."""

import os
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, FNetConfig, GPT2Config

from isotrain.configs import RLConfig, UserError, load_config
from isotrain.configs.schema import ModelConfig
from isotrain.tasks import train_rl
from isotrain.training.rl.rewards import RewardModel, Rewards
from isotrain.training.rl.rollout import PromptRow, Rollout, Token
from support import SAMPLE, column, e2e, flags, metrics, real_data, write_jsonl
from support.models import load_plain
from support.ranks import attempt, train
from support.reference import base_settings
from support.rl import RATE_0, completions, earns, function, train_with

ASKED = [{"role": "user", "content": "Which?"}]
CHATML = "<|im_start|>user\nWhich?<|im_end|>\n<|im_start|>assistant\n"


def completed(text, **columns):
    """Returns a rollout of plain text, as it is when it is scored."""
    row = PromptRow("Which?", columns, {}, [])
    return Rollout(np.array([5]), 9, 0, row, tokens=[Token(7, -1.0)], messages=[{"content": text}])


def test_the_other_built_in_rewards_read_the_last_turn():
    turns = [[{"content": "no"}, {"content": "<think>hm</think> Paris\n"}], [{"content": "Paris"}, {"content": "no"}]]
    assert [earns("exact_match", each, reward_model={"ground_truth": "Paris"}) for each in turns] == [1, 0]
    assert [earns("exact_match", each, answer=["Lutetia", "Paris"]) for each in turns] == [1, 0]
    assert [earns("format", each, "^<think>.+</think>") for each in turns] == [1, 0]


def test_a_row_with_no_usable_answer_is_named_or_skipped(rl, tmp_path):
    (path := tmp_path / "rows.csv").write_text("question,answer\nOne?,1\nRoot?,\\sqrt{2}\n,3\nTwo?,2E+00\n")
    settings = rl | {"data.train_path": path, "rl.rewards": "numeric_answer", "train.checkpoint.output_dir": tmp_path}
    settings |= RATE_0
    attempt(settings, task="rl").assert_refused("rows.csv, line 3", "is a number", "math_answer", "data.skip_bad_rows")
    assert sum(column(train(settings | {"data.skip_bad_rows": True}, tmp_path / "run", task="rl"), "samples")) == 2


ROWS = [
    {"prompt": "Which?"},
    {"prompt": ASKED},
    {"question": "Which?"},
    {"messages": [*ASKED, {"role": "assistant", "content": "This"}]},
    {"input": {"messages": ASKED}},
]


@pytest.mark.parametrize("ranks", [1, e2e(2)])
def test_functions_are_called_as_trl_calls_them(ranks, rl, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [row | {"level": 3} for row in ROWS] * 2)
    changes = {"data.train_path": path, "rl.rewards": [function("witness")], "train.global_batch_size": len(ROWS)}
    changes |= {"rl.num_generations": 2, "rl.max_completion_length": 2}
    assert column(train(rl | changes | RATE_0, tmp_path / "run", ranks, task="rl"), "logged_progress") == [0, 0.5]
    plain, *chats = completions(tmp_path / "run")[: 2 * len(ROWS) : 2]
    assert plain["prompt"] == plain["given"]["prompt"] == "Which?" and isinstance(plain["given"]["completion"], str)
    for chat in chats:
        assert (chat["prompt"], chat["given"]["prompt"]) == (CHATML, ASKED)
        assert column(chat["given"]["completion"], "role") == ["assistant"]
        assert chat["columns"] == ["completion_ids", "input", "level", "messages", "question"]


@pytest.mark.parametrize(
    "name", [e2e("gsm8k_train_first2000.jsonl"), "gsm8k_test_verl_tool_agent.parquet", e2e("gsm8k_test_save_to_disk")]
)
def test_real_prompts_train_as_they_are(name, rl, tmp_path):
    changes = {"data.train_path": real_data(name), "data.max_seq_len": 1024, "train.max_steps": 1}
    changes |= {"rl.rewards": ["numeric_answer", "format"], "rl.format_pattern": "e"}
    (line,) = train(rl | changes, tmp_path, task="rl")
    assert line["reward_numeric_answer"] < 0.5 and 0 < line["reward_format"] < 1
    assert completions(tmp_path)[0]["prompt"].endswith("<|im_end|>\n<|im_start|>assistant\n")


def test_a_reward_model_scores_as_it_was_trained_to(tiny, rl, tmp_path):
    pairs = base_settings(tiny, SAMPLE / "pairs.jsonl", data__max_seq_len=128, train__max_steps=1)
    train(pairs, tmp_path / "judge", task="reward")
    judge, path = (
        tmp_path / "judge" / "model",
        write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Which?"}, {"prompt": ASKED}]),
    )
    changes = {"data.train_path": path, "rl.rewards": [judge, function("witness")], "rl.reward_weights": [-2, 1]}
    train(rl | changes, tmp_path / "run", task="rl")
    model, tokenizer = load_plain(judge, AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(judge)
    for line in completions(tmp_path / "run"):
        prompt = line["given"]["prompt"]
        whole = prompt + line["given"]["completion"]
        text = whole + "<|endoftext|>" if prompt != ASKED else tokenizer.apply_chat_template(whole, tokenize=False)
        score = model(torch.tensor([tokenizer.encode(text)])).logits.item()
        assert line["reward"] == pytest.approx(-2 * score, rel=1e-4, abs=1e-5)


def test_a_reward_models_template_gets_the_recipes_variables_and_the_rows(tiny, rl, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{{ mood }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}")
    pairs = base_settings(tiny, SAMPLE / "pairs.jsonl", data__max_seq_len=128, train__max_steps=1)
    train(pairs | {"data.chat_template": template}, tmp_path / "judge", task="reward")
    judge, moods = tmp_path / "judge" / "model", {"calm": "", "rough": '{"mood": "rough"}'}
    rows = [{"prompt": ASKED, "chat_template_kwargs": cell} for cell in moods.values()]
    changes = {
        "data.train_path": write_jsonl(tmp_path / "rows.jsonl", rows),
        "data.chat_template": template,
        "data.chat_template_kwargs.mood": "calm",
        "rl.rewards": [judge, function("witness")],
    }
    train(rl | changes, tmp_path / "run", task="rl")
    model, tokenizer = load_plain(judge, AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(judge)
    seen = set()
    for line in completions(tmp_path / "run"):
        mood = line["prompt"].partition("<")[0]
        ids = tokenizer.apply_chat_template(ASKED + line["given"]["completion"], mood=mood)["input_ids"]
        assert line["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), rel=1e-4, abs=1e-5)
        seen.add(mood)
    assert seen == set(moods)


def test_a_function_that_fails_on_one_rank_is_named_and_costs_no_step(rl, tmp_path):
    changes = {
        "rl.rewards": [function("fails_later")],
        "rl.max_completion_length": 2,
        "train.checkpoint.save_steps": 99,
    }
    outcome = attempt(rl | changes | {"train.checkpoint.output_dir": tmp_path}, 2, task="rl")
    outcome.assert_refused("functions.py:fails_later", "ZeroDivisionError", "functions.py, line")
    assert len(metrics(tmp_path)) == 2 and (tmp_path / "checkpoints" / "global_step_2").exists()


def test_a_reward_that_fails_in_evaluation_costs_no_step(rl, tmp_path):
    changes = {"rl.rewards": [function("uneven")], "train.checkpoint.save_steps": 99, "train.max_steps": 1}
    changes |= {"data.eval_path": write_jsonl(tmp_path / "odd.jsonl", [{"prompt": "a"}] * 3)}
    settings = rl | changes | {"train.checkpoint.output_dir": tmp_path / "run"}
    attempt(settings, 2, task="rl").assert_refused("uneven", "KeyError")
    assert len(train(settings | {"data.eval_path": None}, tmp_path / "run", task="rl")) == 1
    assert (tmp_path / "run" / "checkpoints" / "global_step_1").exists() and (tmp_path / "run" / "model").exists()


def test_a_file_imports_its_neighbours_and_gets_none_for_a_column_that_some_rows_lack(rl, tmp_path):
    (tmp_path / "grading.py").write_text("def grade(level):\n    return level\n")
    (tmp_path / "mine.py").write_text("from grading import grade\ndef f(level):\n    return list(map(grade, level))\n")
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "level": 3}, {"prompt": "b"}])
    changes = {"data.train_path": path, "rl.rewards": f"{tmp_path}/mine.py:f", "train.global_batch_size": 2}
    assert column(train(rl | changes | RATE_0, tmp_path / "run", 2, task="rl"), "reward") == [3]


def test_a_text_beyond_a_reward_models_positions_gets_no_score(rl, tmp_path):
    config = GPT2Config(vocab_size=512, n_positions=24, n_embd=8, n_layer=1, n_head=1, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(tmp_path / "judge")
    train(rl | {"rl.rewards": tmp_path / "judge", "train.max_steps": 2}, tmp_path / "run", task="rl")
    assert {type(x["reward"]) for x in completions(tmp_path / "run")} == {float, type(None)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rl.rewards": [function("too_few")]}, "too_few.*1 values for 2 completions"),
        ({"rl.rewards": [function("exits")]}, "exits.*SystemExit"),
        ({"rl.rewards": [function("wordy")]}, "wordy.*finite number"),
        ({"rl.rewards": [function("needs_more")]}, "needs_more.*label.*It can take: kind"),
        ({"rl.rewards": [function("lowids")]}, "Did you mean low_ids"),
        ({"rl.rewards": ["nowhere.py:f"]}, "no file nowhere.py"),
        ({"rl.rewards": ["nowhere.scores:f"]}, "no module nowhere.scores"),
        ({"rl.rewards": ["json:lods"]}, "Did you mean loads"),
        ({"rl.rewards": ["json:JSONDecoder"]}, "is a class.*rl.environment"),
        ({"rl.rewards": ["exact"]}, "Did you mean exact_match"),
        ({"rl.rewards": [SAMPLE]}, "not a reward model"),
        ({"rl.algorithm": "rloo", "rl.teacher_path": SAMPLE}, "rl.teacher_path.*grpo"),
        ({"rl.num_generations": 1}, "rl.num_generations.*2"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_reward_that_cannot_serve_is_refused(changes, words, rl, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(UserError, match=words):
        rewards = Rewards(load_config(RLConfig, flags(rl | changes)), ["kind"], torch.device("cpu"))
        rewards([completed("a"), completed("b")], trainer_state=None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rl.rewards": ["exact_match"]}, ["prompts.jsonl, line", "needs an answer"]),
        ({"rl.tools": [function("untyped")]}, ["untyped", "Give each argument a type"]),
    ],
    ids=["answer", "tool"],
)
def test_mistakes(changes, words, rl, tmp_path):
    attempt(rl | changes | {"train.checkpoint.output_dir": tmp_path}, task="rl").assert_refused(*words)


def test_a_function_is_named_by_its_module(rl, tmp_path):
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading" / "__init__.py").write_text("from grading.scores import length\n")
    (tmp_path / "grading" / "scores.py").write_text(
        "def length(completion_ids):\n    return map(len, completion_ids)\n"
    )
    changes = {"rl.rewards": ["grading.scores:length", "grading.scores.length", "grading:length"], "train.max_steps": 1}
    train_with(train_in, rl | changes, tmp_path / "run", tmp_path)
    (line,) = metrics(tmp_path / "run")
    assert [line[f"reward_length_{number}"] for number in (1, 2, 3)] == [line["completion_length"]] * 3


def train_in(argv, folder):
    os.chdir(folder)
    train_rl.main(argv)


OWN_CODE = """
from helper import BONUS

def score(completions):
    return [BONUS] * len(completions)

def wave():
    return "hi"

class Game:
    def reset(self):
        pass
"""


@pytest.mark.parametrize(
    ("key", "name", "edited"),
    [
        ("rl.rewards", "score", "helper.py"),
        ("rl.environment", "Game", "mine.py"),
        e2e("rl.tools", "wave", "mine.py"),
    ],
)
def test_code_that_changed_since_the_checkpoint_is_a_change(key, name, edited, rl, tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 1\n")
    (tmp_path / "mine.py").write_text(OWN_CODE)
    run = tmp_path / "run"
    settings = rl | {key: f"{tmp_path}/mine.py:{name}", "data.max_seq_len": 1024, "train.checkpoint.save_steps": 9}
    settings |= RATE_0 | {"train.max_steps": 2}
    train(settings | {"train.time_limit_minutes": 1e-9}, run, task="rl")
    with open(tmp_path / edited, "a") as stream:
        stream.write("BONUS = 20\n")
    outcome = attempt(settings | {"train.checkpoint.output_dir": run}, task="rl")
    outcome.assert_refused("the contents of", "mine.py", "--train.checkpoint.load_path")
    lines = train(settings | {"train.checkpoint.load_path": run / "checkpoints" / "global_step_1"}, run, task="rl")
    assert len(lines) == 2 and (key != "rl.rewards" or column(lines, "reward") == [1, 20])


def save_judge(folder, config):
    torch.manual_seed(len(list(folder.glob("*"))))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SAMPLE).save_pretrained(folder)
    return folder


def test_a_reward_model_that_changed_since_the_checkpoint_is_a_change(rl, tmp_path):
    config = GPT2Config(vocab_size=512, n_embd=8, n_layer=1, n_head=1, num_labels=1)
    settings = rl | {"rl.rewards": save_judge(tmp_path / "judge", config), "train.checkpoint.save_steps": 9}
    train(settings | {"train.time_limit_minutes": 1e-9}, tmp_path / "run", task="rl")
    save_judge(tmp_path / "judge", config)
    outcome = attempt(settings | {"train.checkpoint.output_dir": tmp_path / "run"}, task="rl")
    outcome.assert_refused("the contents of", "judge")


SMALL = {"vocab_size": 512, "num_labels": 1, "initializer_range": 0.2}
LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("config", "passes"),
    [
        (GPT2Config(n_embd=16, n_layer=1, n_head=1, **SMALL), 1),
        (GPT2Config(n_embd=16, n_layer=1, n_head=1, pad_token_id=0, **SMALL), 1),
        (BertConfig(num_attention_heads=1, **LAYER, **SMALL), 1),
        (FNetConfig(**LAYER, **SMALL), 9),  # which mixes all of its tokens, padding too
    ],
    ids=["no padding token", "padding is EOS", "encoder", "no mask"],
)
def test_a_reward_model_scores_a_batch_as_it_scores_each_text(config, passes, tmp_path):
    folder = save_judge(tmp_path / "judge", config)
    judge = RewardModel(ModelConfig(model_path=str(folder)), torch.device("cpu"), torch.float32, {})
    calls = []
    judge.model.register_forward_hook(lambda *_: calls.append(1))
    texts = ["the capital of " * count for count in (3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 8, 7)]
    scores = judge(list(map(completed, texts)))

    model, tokenizer = load_plain(folder, AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(folder)
    expected = [
        model.eval()(torch.tensor([tokenizer.encode(f"Which?{text}<|endoftext|>")])).logits.item() for text in texts
    ]
    assert scores == pytest.approx(expected, rel=1e-4, abs=1e-5) and len(calls) == passes
