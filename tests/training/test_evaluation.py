"""The baseline, evaluation on its own, token accuracy and sample answers."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from isotrain.tasks import cli, train_text
from isotrain.training.options import evaluation
from support import FSDP, SAMPLE, e2e, flags, metrics, timeless, write_jsonl
from support.models import files_of, load_plain, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import base_settings, loss_sum, token_rows
from support.rl import rl_settings, save_policy

OUT = "train.checkpoint.output_dir"
ULYSSES = {"train.accelerator.ulysses_size": 2}
QUESTIONS = ["What is the capital of Kenya?", "Gold \x1b[2J"]


@pytest.fixture(scope="module")
def settings(settings):
    return settings | {"train.micro_batch_size": 4}


def samples(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("held") / "held.jsonl", token_rows(60)[:8])


@torch.no_grad()
def half_predictable_rows(model):
    """Returns rows in which every other token is the model's first choice, and the share of targets that are."""
    rows = token_rows(6, seed=3, longest=20)
    hits = []
    for row in rows:
        for position in range(1, len(row["input_ids"])):
            likeliest = int(model(torch.tensor([row["input_ids"][:position]])).logits[0, -1].argmax())
            if position % 2:
                row["input_ids"][position] = likeliest
            if row["labels"][position] != -100:
                row["labels"][position] = row["input_ids"][position]
                hits.append(row["input_ids"][position] == likeliest)
    return rows, sum(hits) / len(hits)


@pytest.mark.parametrize(
    ("family", "ranks", "task", "changes"),
    [
        ("gemma2", 2, "text", ULYSSES),
        ("qwen3", 1, "text", {"train.z_loss": 0.1}),
        e2e("qwen3", 1, "distill", {}),
        e2e("hyperclovax", 1, "text", {}),
        e2e("qwen3", 1, "text", {"train.torch_compile.enable": True}),
    ],
)
def test_the_baseline_and_token_accuracy_are_those_of_transformers(family, ranks, task, changes, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    model = load_plain(source).eval()
    rows, accuracy = half_predictable_rows(model)
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = base_settings(source, data, data__eval_path=data, train__eval_at_start=True) | changes
    if task == "distill":
        settings["distill.teacher_path"] = source
    baseline, first = train(settings, tmp_path / "run", ranks, task=task)

    assert baseline["step"] == 0 and "loss" not in baseline and 0.3 < accuracy < 0.7
    assert baseline["eval_token_accuracy"] == first["token_accuracy"] == pytest.approx(accuracy)
    sums, counts = zip(*(loss_sum(model, row) for row in rows), strict=True)
    name = "eval_cross_entropy" if task == "distill" else "eval_loss"
    assert baseline[name] == pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)


def test_evaluation_and_samples_change_no_bit_of_training(settings, held, tmp_path):
    settings = settings | {"model.model_config": '{"attention_dropout":0.2}', "train.max_steps": 2}
    plain = train(settings, tmp_path / "plain", 2)
    more = {"data.eval_path": held, "train.eval_at_start": True, "train.eval_steps": 1, "train.sample_eval_rows": 2}
    lines = train(settings | more | {"train.sample_max_new_tokens": 3}, tmp_path / "evaluated", 2)
    assert [{name: line[name] for name in timeless(plain)[0]} for line in lines[1:]] == timeless(plain)
    assert cli.main(["compare", str(tmp_path / "plain"), str(tmp_path / "evaluated"), "--rtol", "0"]) == 0


def test_evaluating_alone_writes_one_line_and_never_harms_a_run(settings, held, tmp_path):
    settings = settings | {"data.eval_path": held, "train.checkpoint.save_steps": 4}
    alone = settings | {"train.max_steps": 0}
    run = tmp_path / "run"
    train(alone, run)
    (baseline,) = train(alone, run, 2)
    assert baseline["step"] == 0 and {path.name for path in run.glob("[!.]*")} == {
        "isotrain.log",
        "metrics.jsonl",
        "run.json",
        "config.yaml",
    }

    lines = train(settings, run)
    assert lines[0]["step"] == 1
    before = files_of(run)
    checkpoint = run / "checkpoints/global_step_4"
    for changes in ({}, {"train.checkpoint.overwrite": True}):
        attempt(alone | changes | {OUT: run}).assert_refused("only evaluates", checkpoint)
    assert files_of(run) == before
    (line,) = train(alone | {"train.checkpoint.load_path": checkpoint}, tmp_path / "again")
    assert line["step"] == 4 and line["eval_loss"] == lines[-1]["eval_loss"] < baseline["eval_loss"]


def test_with_overwrite_the_baseline_outlasts_the_clearing(settings, held, tmp_path):
    settings = settings | {"train.eval_at_start": True, "train.sample_prompts": "a", "train.sample_max_new_tokens": 2}
    train(settings, tmp_path)
    lines = train(settings | {"data.eval_path": held, "train.checkpoint.overwrite": True}, tmp_path)
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4] and "eval_loss" in lines[0]
    assert [sample["step"] for sample in samples(tmp_path)] == [0, 4]


@pytest.mark.parametrize(
    "key",
    [
        "train.eval_at_start=true",
        "train.max_steps=0",
        "train.checkpoint.keep_best=eval_loss",
        "train.sample_eval_rows=1",
    ],
)
def test_a_key_with_nothing_to_evaluate_is_refused(key, settings):
    name, value = key.split("=")
    attempt(settings | {name: value}).assert_refused(name, "data.eval_fraction")


def greedy_answer(folder, ids):
    model, tokenizer = load_plain(folder), AutoTokenizer.from_pretrained(folder)
    output = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False, pad_token_id=0)[0, len(ids) :]
    return tokenizer.decode(output).removesuffix("<|im_end|>").removesuffix("<|endoftext|>")


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("llama", 2, {"train.gradient_checkpointing.enable": True}),
        e2e("qwen3", 2, {"model.lora.enable": True, FSDP + "offload": True}),
        e2e("qwen3_moe", 2, ULYSSES),
        e2e("qwen3", 1, {"train.torch_compile.enable": True}),
        e2e("lfm2", 1, {}),
        e2e("bloom", 1, {}),
        e2e("hyperclovax", 1, {}),
    ],
)
def test_samples_are_the_greedy_answers_of_transformers(family, ranks, changes, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    rows = [json.loads(line) for line in (SAMPLE / "validation.jsonl").read_text().splitlines()[:8]]
    held = write_jsonl(tmp_path / "held.jsonl", rows)
    settings = base_settings(source, SAMPLE / "train.jsonl", data__eval_path=held) | changes
    settings |= {"train.max_steps": 2, "train.eval_steps": 1, "train.micro_batch_size": 4, OUT: tmp_path / "run"}
    settings |= {"train.sample_prompts": QUESTIONS, "train.sample_eval_rows": 7, "train.sample_max_new_tokens": 6}
    outcome = attempt(settings, ranks)
    assert outcome.status == 0 and "Prompt: Gold \\x1b[2J" in outcome.output and "\x1b" not in outcome.output

    written = samples(tmp_path / "run")
    assert [sample["step"] for sample in written] == [1] * 9 + [2] * 9
    chats = [[{"role": "user", "content": question}, None] for question in QUESTIONS]
    chats += [row["messages"] for row in rows[:7]]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    for sample, (question, answer) in zip(written[-9:], chats, strict=True):
        ids = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        assert sample["answer"] == greedy_answer(tmp_path / "run/model", ids)
        assert answer is None or (sample["expected"] and answer["content"].startswith(sample["expected"]))


def test_samples_go_to_the_dashboards_and_a_resume_repeats_none(settings, tmp_path):
    settings = settings | {"train.sample_prompts": "# *a*", "train.sample_max_new_tokens": 6, "train.eval_steps": 2}
    settings |= {"train.eval_at_start": True, "train.tensorboard.enable": True, "train.wandb.enable": True}
    settings |= {"train.checkpoint.save_steps": 2}
    train(settings, tmp_path)
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-*/files/media/table/eval/*.json")]
    logged = sorted(tuple(table["data"][0][:3]) for table in tables)
    assert logged == [(sample["step"], "# *a*", sample["answer"]) for sample in samples(tmp_path)]
    texts = EventAccumulator(str(tmp_path / "runs")).Reload().Tensors("samples/1/text_summary")
    assert [text.step for text in texts] == [0, 2, 4] and b"\n\n    # *a*\n" in texts[0].tensor_proto.string_val[0]

    first = samples(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert first[-1]["answer"] == greedy_answer(tmp_path / "model", tokenizer.encode("# *a*"))
    back = {"train.checkpoint.load_path": tmp_path / "checkpoints/global_step_2", "train.checkpoint.overwrite": True}
    train(settings | back | {"train.wandb.enable": False}, tmp_path)
    assert samples(tmp_path) == first


@pytest.mark.parametrize("task", ["dpo", "rl", e2e("reward")])
def test_the_other_tasks_hold_out_sample_and_keep_their_best(task, tmp_path):
    policy = save_policy(tmp_path / "policy")
    settings = base_settings(policy, SAMPLE / "pairs.jsonl", train__micro_batch_size=4)
    metric, choose = "eval_loss", min
    if task == "rl":
        settings, metric, choose = rl_settings(policy, tmp_path), "eval_reward", max
    settings |= {"data.eval_fraction": 0.3, "train.max_steps": 2, "train.eval_at_start": True, "train.eval_steps": 1}
    settings |= {"train.checkpoint.keep_best": metric, OUT: tmp_path / "run"}
    with_samples = settings | {"train.sample_eval_rows": 1, "train.sample_max_new_tokens": 3}
    if task == "reward":
        attempt(with_samples, task=task).assert_refused("writes no text")
        with_samples = settings
    outcome = attempt(with_samples, 2 if task == "rl" else 1, task=task)
    lines = metrics(tmp_path / "run")
    best = choose(lines, key=lambda line: line[metric])
    assert f"The best step is {best['step']}," in outcome.output and outcome.status == (best["step"] == 0)
    assert task == "reward" or len(samples(tmp_path / "run")) == len(lines)
    (alone,) = train(with_samples | {"train.max_steps": 0}, tmp_path / "alone", task=task)
    assert alone[metric] == pytest.approx(lines[0][metric], rel=1e-4)


def test_a_samples_file_of_the_users_own_is_left_alone_and_the_runs_is_not(settings, tmp_path):
    settings = settings | {"train.max_steps": 1}
    own = write_jsonl(tmp_path / "own" / "samples.jsonl", token_rows(9))
    before = own.read_bytes()
    for overwrite in (False, True):
        train(settings | {"data.train_path": own, "train.checkpoint.overwrite": overwrite}, own.parent)
    attempt(settings | {"train.sample_prompts": "a", "data.train_path": own, OUT: own.parent}).assert_refused(
        "its own source"
    )
    assert own.read_bytes() == before

    train(settings | {"train.sample_prompts": "a", "train.sample_max_new_tokens": 1}, tmp_path / "run")
    train(settings | {"train.checkpoint.overwrite": True}, tmp_path / "run")
    assert not (tmp_path / "run/samples.jsonl").exists()


def test_a_checkpoint_that_is_a_link_still_continues_the_folders_metrics(settings, tmp_path):
    settings = settings | {"train.checkpoint.save_steps": 1}
    train(settings | {"train.max_steps": 1}, tmp_path / "run")
    checkpoint = tmp_path / "run/checkpoints/global_step_1"
    checkpoint.symlink_to(checkpoint.rename(tmp_path / "elsewhere"))
    assert len(train(settings | {"train.max_steps": 2}, tmp_path / "run")) == 2


def as_a_large_model(argv):
    evaluation._MAX_GATHERED_SHARE = -1
    train_text.main(argv)


@pytest.mark.e2e
def test_a_model_that_is_gathered_for_each_token_gives_the_same_samples(settings, tmp_path):
    settings = settings | {"train.sample_prompts": QUESTIONS, "train.sample_max_new_tokens": 5, "train.eval_steps": 1}
    settings["train.max_steps"] = 2
    lines = train(settings, tmp_path / "kept", 2)
    outcome = spawn(2, as_a_large_model, flags(settings | {OUT: tmp_path / "large"}))
    assert outcome.status == 0, outcome.output
    assert samples(tmp_path / "large") == samples(tmp_path / "kept")
    assert timeless(metrics(tmp_path / "large")) == timeless(lines)
