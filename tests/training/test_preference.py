"""DPO and reward models against TRL, which runs each answer as a sequence of its own."""

import random

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support import MODES, assert_same_curve, column, e2e, metrics, timeless, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import base_settings

STEPS, LR = 3, 5e-4
NAMES = ("loss", "grad_norm", "accuracy", "margin")
LORA = {"model.lora.enable": True, "train.optimizer.lr": 3e-3}
ULYSSES = {
    "train.accelerator.ulysses_size": 2,
    "train.pad_to_length": True,
    "train.gradient_checkpointing.enable": True,
}
LAYOUTS = MODES | {"ulysses": (2, ULYSSES)}


def make_pairs(count=4 * STEPS):
    rng, words = random.Random(0), ["the", "capital", "of", "is", "symbol", "for", "gold", "Paris", "z", "12"]

    def text(most):
        return "".join(" " + word for word in rng.choices(words, k=rng.randint(2, most)))

    return [
        {"prompt": "Say" + text(9) + ":", "chosen": text(12), "rejected": text(5), "margin": rng.random()}
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def pairs(tiny, tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", make_pairs())
    return base_settings(tiny, path, data__shuffle=False, train__optimizer__lr=LR, data__max_seq_len=96)


def trl_curve(trainer, config, model, folder, **options):
    arguments = config(
        str(folder / "trl"),
        per_device_train_batch_size=4,
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="cosine",
        adam_beta2=0.95,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    run = trainer(str(model), args=arguments, train_dataset=datasets.Dataset.from_list(make_pairs()))
    run.train()
    renamed = {"rewards/accuracies": "accuracy", "rewards/margins": "margin"}
    for side in ("chosen", "rejected"):
        renamed |= {f"rewards/{side}": f"{side}_reward", f"logps/{side}": f"{side}_logprob"}
    return [{renamed.get(name, name): value for name, value in line.items()} for line in run.state.log_history[:STEPS]]


@pytest.mark.parametrize(
    ("ranks", "ours", "theirs"),
    [
        (1, {}, {}),
        (1, {"dpo.loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        (1, {"dpo.loss_type": "hinge", "dpo.beta": 0.5}, {"loss_type": ["hinge"], "beta": 0.5}),
        (1, {"dpo.loss_type": "robust", "dpo.label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        (3, {"dpo.sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
    ids=["sigmoid", "ipo", "hinge", "robust", "sft"],
)
def test_dpo_matches_trl(ranks, ours, theirs, tiny, pairs, tmp_path):
    lines, expected = (
        train(pairs | ours | {"train.micro_batch_size": 2}, tmp_path / "run", ranks, task="dpo"),
        trl_curve(trl.DPOTrainer, trl.DPOConfig, tiny, tmp_path, **theirs),
    )
    assert_same_curve(lines, expected)
    assert_same_curve(lines[1:], expected[1:], rtol=1e-3, names=("accuracy", "margin"))
    assert_same_curve(lines, expected, names=("chosen_logprob", "rejected_logprob"))
    assert_same_curve(lines, expected, rtol=1e-3, atol=1e-5, names=("chosen_reward", "rejected_reward"))


def test_simpo_matches_its_formula_and_a_named_reference_is_used(tiny, pairs, tmp_path):
    tokenizer, other = AutoTokenizer.from_pretrained(tiny), save_tiny_model(tmp_path / "other", "llama", seed=1)

    def logprobs(model, row, side):
        ids = torch.tensor([*tokenizer.encode(row["prompt"] + row[side]), tokenizer.eos_token_id])
        return (
            model(ids[None])
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, ids[1:, None])[len(tokenizer.encode(row["prompt"])) - 1 :]
        )

    def margins(folder, reduce):
        model = load_plain(folder)
        return torch.stack(
            [reduce(logprobs(model, x, "chosen")) - reduce(logprobs(model, x, "rejected")) for x in make_pairs(4)]
        )

    pairs = pairs | {"train.max_steps": 1}
    simpo = train(pairs | {"dpo.loss_type": "simpo", "dpo.beta": 2}, tmp_path / "simpo", task="dpo")
    chosen = [2 * logprobs(load_plain(tiny), row, "chosen").mean().item() for row in make_pairs(4)]
    assert simpo[0]["chosen_reward"] == pytest.approx(sum(chosen) / 4, rel=1e-4)
    assert simpo[0]["chosen_reward"] - simpo[0]["rejected_reward"] == pytest.approx(simpo[0]["margin"])
    assert simpo[0]["loss"] == pytest.approx(
        -(2 * margins(tiny, torch.mean) - 0.5).sigmoid().log().mean().item(), rel=1e-5
    )
    named = train(pairs | {"dpo.ref_model_path": other}, tmp_path / "named", task="dpo")
    assert named[0]["margin"] == pytest.approx(
        0.1 * (margins(tiny, torch.sum) - margins(other, torch.sum)).mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("ranks", [1, e2e(3)])
def test_reward_matches_trl(ranks, tiny, pairs, tmp_path):
    one_head = {"train.optimizer.lr": 0, "train.max_steps": 1}  # for both to begin with
    train(pairs | one_head, tmp_path / "start", task="reward")
    start = tmp_path / "start" / "model"
    lines = train(
        pairs | {"model.model_path": start, "reward.center_coefficient": 0.05}, tmp_path / "run", ranks, task="reward"
    )
    assert_same_curve(
        lines,
        trl_curve(trl.RewardTrainer, trl.RewardConfig, start, tmp_path, center_rewards_coefficient=0.05),
        names=NAMES,
    )


@pytest.mark.parametrize(
    ("task", "more", "modes"),
    [
        pytest.param("dpo", {"train.max_steps": 2}, ["zero3"], id="dpo-full-zero3"),
        pytest.param(
            "reward", LORA | {"train.max_steps": 1, "train.micro_batch_size": 2}, ["ulysses"], id="reward-lora-ulysses"
        ),
        e2e("dpo", {}, ["ddp", "ulysses"], id="dpo-full"),
        e2e("dpo", LORA, ["zero2", "zero3"], id="dpo-lora"),
        e2e("reward", {}, ["zero3", "hsdp"], id="reward-full"),
    ],
)
def test_every_mode_gives_one_curve_and_resumes_exactly(task, more, modes, pairs, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", make_pairs(3))
    settings = pairs | more | {"data.eval_path": held, "train.enable_full_determinism": True}
    settings["train.checkpoint.save_steps"] = 1
    expected = train(settings | {"train.micro_batch_size": 4}, tmp_path / "one", task=task)
    for mode in modes:
        ranks, changes = LAYOUTS[mode]
        lines = train(settings | changes, tmp_path / mode, ranks, task=task)
        assert_same_curve(lines, expected)
        assert_same_curve(lines[-1:], expected[-1:], names=("eval_loss", "eval_accuracy"))
        if mode == "zero3":
            first = {"train.checkpoint.load_path": tmp_path / mode / "checkpoints" / "global_step_1"}
            assert timeless(train(settings | first, tmp_path / "resumed", 2, task=task)) == timeless(lines[1:])


@pytest.mark.parametrize("family", ["qwen3", e2e("qwen3_moe")])
def test_the_reference_is_the_starting_adapter_and_dropout_is_off(family, pairs, settings, tmp_path):
    source = {"model.model_path": save_tiny_model(tmp_path / "source", family, attention_dropout=0.5)}
    train(settings | source | LORA | {"train.max_steps": 1}, tmp_path / "sft")
    continued = pairs | source | LORA | {"model.lora.adapter_path": tmp_path / "sft" / "adapter"}
    continued |= {"train.max_steps": 2, "train.micro_batch_size": 4}
    outcome = attempt(continued | {"train.checkpoint.output_dir": tmp_path / "dpo"}, 2, task="dpo")
    assert outcome.status == 0 and "frozen copy" not in outcome.output, outcome.output
    lines = metrics(tmp_path / "dpo")
    assert (lines[0]["loss"], lines[0]["margin"]) == pytest.approx((0.693147, 0), abs=1e-6) and lines[1]["margin"] != 0
    assert_same_curve(
        train(continued | {"dpo.ref_model_path": tmp_path / "sft" / "model"}, tmp_path / "named", task="dpo"), lines
    )


@pytest.mark.parametrize(("family", "ranks"), [("bloom", 1), e2e("bloom", 3), e2e("lfm2", 3)])
def test_a_padded_or_hybrid_model_matches_trl(family, ranks, pairs, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    lines = train(
        pairs | {"model.model_path": source, "train.micro_batch_size": 2}, tmp_path / "run", ranks, task="dpo"
    )
    assert_same_curve(lines, trl_curve(trl.DPOTrainer, trl.DPOConfig, source, tmp_path))


@pytest.mark.parametrize(
    ("ranks", "kind", "lora"), [(1, "chat", {}), (1, "plain", LORA), e2e(1, "plain", {}), e2e(2, "chat", LORA)]
)
def test_the_reward_export_gives_the_same_scores_in_stock_transformers(ranks, kind, lora, tiny, pairs, tmp_path):
    rows = [{"chosen": "A" + x["chosen"], "rejected": "B" + x["rejected"]} for x in make_pairs(4)]  # nothing in common
    if kind == "chat":
        rows = [
            {side: [{"role": "user", "content": "Say"}, {"role": "assistant", "content": x}] for side, x in row.items()}
            for row in rows
        ]
    path = write_jsonl(tmp_path / "pairs.jsonl", rows)
    lines = train(
        pairs | lora | {"data.train_path": path, "data.eval_path": path}, tmp_path / "run", ranks, task="reward"
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    texts = [
        x + tokenizer.eos_token if kind == "plain" else tokenizer.apply_chat_template(x, tokenize=False)
        for row in rows
        for x in row.values()
    ]
    models = [load_plain(tmp_path / "run" / "model", AutoModelForSequenceClassification)]
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained(
            tiny, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        models.append(peft.PeftModel.from_pretrained(base, tmp_path / "run" / "adapter"))
    for model in models:
        chosen, rejected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).unbind(1)
        assert (chosen - rejected).mean().item() == pytest.approx(lines[-1]["eval_margin"], rel=1e-4)
    assert column(lines, "samples") == [4]
