"""GRPO and RLOO against TRL, which is given the same rollouts, and on every layout."""

import statistics

import datasets
import numpy as np
import pytest
import torch
import trl
from transformers import AutoTokenizer

from isotrain.configs.options.tasks import RLOptions
from isotrain.training.rl.objectives import advantages_of
from support import MODES, SAMPLE, assert_same_curve, column, e2e, functions, metrics, timeless, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, train
from support.reference import base_settings
from support.rl import GROUP, LIMIT, RATE_0, STOPS, completions, function, make_prompts

# With a large epsilon, Adam's step is proportional to the gradient, so equal weights mean equal gradients.
LR, EPS = 3.0, 100.0
STEPS = 2
LORA = {"model.lora.enable": True, "train.optimizer.lr": 3e-3}
ULYSSES = {
    "train.accelerator.ulysses_size": 2,
    "train.gradient_checkpointing.enable": True,
    "rl.sampling_batch_size": 1,
    "train.pad_to_length": True,
}
RLOO = {"rl.algorithm": "rloo", "rl.beta": 0.1}
TWICE, MASKED = {"num_iterations": 2}, {"mask_truncated_completions": True}
BY_SEQUENCE = {"importance_sampling_level": "sequence", "epsilon": 0.004} | TWICE
LAYOUTS = MODES | {"ulysses": (2, ULYSSES)}


def run_trl(policy, rollouts, options, folder):
    is_rloo = options.pop("algorithm", None) == "rloo"
    kind, config = (trl.RLOOTrainer, trl.RLOOConfig) if is_rloo else (trl.GRPOTrainer, trl.GRPOConfig)
    steps, advantages = (rollouts[at : at + 3 * GROUP] for at in range(0, len(rollouts), 3 * GROUP)), []

    class Replay(kind):
        def _generate_single_turn(self, *arguments):
            ids = [line["ids"] for line in next(steps)]
            return ids if is_rloo else (ids, None, None)

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            advantages.extend(batch["advantages"].tolist())
            return batch

    arguments = config(
        str(folder),
        per_device_train_batch_size=3 * GROUP,
        num_generations=GROUP,
        max_completion_length=LIMIT,
        max_steps=STEPS * options.get("num_iterations", 1),
        reward_weights=[1.0, 0.5],
        learning_rate=LR,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        adam_epsilon=EPS,
        max_grad_norm=1e9,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": torch.float32, "attention_dropout": 0.0},
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **({"beta": 0.0} | options),
    )
    rewards, rows = [functions.uneven, functions.first_is_even], datasets.Dataset.from_list(make_prompts())
    trainer = Replay(str(policy), reward_funcs=rewards, args=arguments, train_dataset=rows)
    trainer.train()
    return trainer.state.log_history[:-1], advantages, trainer.model


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (1, {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "scale_rewards": "batch"}),
        (1, {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon": 0.02, "epsilon_high": 0.05} | TWICE),
        (1, BY_SEQUENCE | {"beta": 0.3}),
        (1, MASKED | {"beta": 0.3}),
        (1, {"algorithm": "rloo", "beta": 0.1, "temperature": 0.7} | TWICE),
        e2e(2, {"beta": 0.3, "num_iterations": 3, "epsilon": 0.05, "scale_rewards": "batch"}),
        e2e(2, BY_SEQUENCE | {"loss_type": "grpo"}),
        e2e(2, MASKED | {"loss_type": "grpo"}),
        e2e(1, MASKED | {"loss_type": "dr_grpo"}),
        e2e(2, MASKED | {"algorithm": "rloo", "beta": 0.1}),
        e2e(1, {"algorithm": "rloo"}),
    ],
    ids=str,
)
def test_advantages_loss_and_gradients_match_trl(ranks, options, policy, rl, tmp_path):
    settings = rl | {f"rl.{name}": value for name, value in options.items()}
    settings |= {"rl.rewards": [function("uneven"), function("first_is_even")], "rl.reward_weights": [1, 0.5]}
    settings |= {f"train.optimizer.{k}": v for k, v in {"lr": LR, "lr_min": LR, "eps": EPS, "max_grad_norm": 0}.items()}
    lines = train(
        settings | {"train.micro_batch_size": 3, "train.max_steps": STEPS}, tmp_path / "run", ranks, task="rl"
    )
    rollouts = completions(tmp_path / "run")
    assert len({len(x["ids"]) for x in rollouts}) > 4 and None in column(rollouts, "reward")

    updates, advantages, model = run_trl(policy, rollouts, dict(options), tmp_path / "trl")
    assert column(rollouts, "advantage") == pytest.approx(advantages, rel=1e-4, abs=1e-5)
    names = {"loss": "loss", "grad_norm": "grad_norm", "clipped_share": "clip_ratio/region_mean"}
    names |= {"kl": "kl"} if "beta" in options and "algorithm" not in options else {}
    if options.get("algorithm") and options.get("mask_truncated_completions"):
        del names["loss"]  # to which TRL adds a constant for each masked completion
    each = options.get("num_iterations", 1)
    expected = [
        {ours: statistics.fmean(x[theirs] for x in updates[at : at + each]) for ours, theirs in names.items()}
        for at in range(0, len(updates), each)
    ]
    assert_same_curve(lines, expected, names=names, atol=1e-6)
    assert (max(column(lines, "clipped_share")) > 0) == (each > 1)
    # Ours is the entropy at sampling, which is what TRL measures in the first update on those rollouts.
    if "mask_truncated_completions" not in options:  # where TRL's is over the completions that are left
        assert column(lines, "entropy") == pytest.approx(column(updates[::each], "entropy"), rel=1e-4)
    assert 0 < max(column(lines, "cut_share")) < 1
    assert max(column(lines, "logprob_gap")) < 1e-5

    start, ours, theirs = (
        torch.nn.utils.parameters_to_vector(x.parameters())
        for x in (load_plain(policy), load_plain(tmp_path / "run" / "model"), model)
    )
    assert (ours - theirs).norm() < 1e-4 * (theirs - start).norm()


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1, np.nan, 1, 1], [np.nan, 2, np.nan], [np.nan] * 2])
def test_a_flat_group_has_exactly_no_advantage(rewards, algorithm):
    options = RLOptions(algorithm, ["exact_match"])
    assert advantages_of(rewards, rewards, options).tolist() == [0] * len(rewards)


@pytest.mark.parametrize(("ranks", "more"), [(1, {}), (1, RLOO), e2e(2, RLOO)], ids=str)
def test_a_constant_reward_is_logged_and_is_no_success(ranks, more, rl, tmp_path):
    changes = {"rl.rewards": [function("constant")], "train.max_steps": STEPS, "train.checkpoint.output_dir": tmp_path}
    attempt(rl | more | changes, ranks, task="rl").assert_refused("learned nothing", "the same one")
    lines = metrics(tmp_path)
    assert [(x["loss"], x["grad_norm"], x["flat_share"]) for x in lines] == [(0, 0, 1)] * STEPS
    assert column(lines, "reward") == pytest.approx([0.35] * STEPS)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("algorithm", ["grpo", e2e("rloo")])
def test_reward_rises(algorithm, rl, tmp_path):
    settings = rl | {
        "rl.algorithm": algorithm,
        "train.max_steps": 15,
        "train.optimizer.lr_decay_style": "constant",
        "train.optimizer.lr": 1e-2,
    }
    rewards = column(train(settings | {"rl.num_generations": 8}, tmp_path, task="rl"), "reward")
    assert statistics.fmean(rewards[:3]) < 0.55 and statistics.fmean(rewards[-3:]) > 0.8


@pytest.fixture(scope="module")
def reward_model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    train(base_settings(tiny, SAMPLE / "pairs.jsonl", data__max_seq_len=128, train__max_steps=1), folder, task="reward")
    return folder / "model"


@pytest.mark.parametrize(
    ("algorithm", "more", "modes"),
    [
        pytest.param("grpo", {"rl.max_completion_length": 3}, ["zero3"], id="grpo-full-zero3"),
        e2e("grpo", {}, ["ddp", "ulysses"], id="grpo-full"),
        e2e("grpo", LORA, ["zero2", "hsdp"], id="grpo-lora"),
        e2e("rloo", {}, ["zero2", "hsdp"], id="rloo-full"),
        e2e("rloo", LORA, ["ddp", "zero3", "ulysses"], id="rloo-lora"),
    ],
)
def test_every_mode_gives_one_run_and_resumes_exactly(algorithm, more, modes, rl, reward_model, tmp_path):
    settings = (
        rl | more | {"rl.algorithm": algorithm, "rl.beta": 0.05, "rl.rewards": [function("low_ids"), reward_model]}
    )
    settings |= {"data.eval_path": write_jsonl(tmp_path / "eval.jsonl", make_prompts(4)), "train.max_steps": STEPS}
    settings |= {"train.enable_full_determinism": True}
    expected = train(settings, tmp_path / "one", task="rl")
    assert expected[-1]["kl"] != 0 and "reward_model" in expected[0]
    for mode in modes:
        ranks, changes = LAYOUTS[mode]
        changes = settings | changes | {"train.micro_batch_size": 3}
        lines = train(changes, tmp_path / mode, ranks, task="rl")
        assert column(completions(tmp_path / mode), "ids") == column(completions(tmp_path / "one"), "ids")
        names = ("loss", "grad_norm", "reward", "kl", "entropy", "tokens", "completion_length")
        assert_same_curve(lines, expected, names=names, atol=1e-6)
        assert_same_curve(lines[-1:], expected[-1:], names=("eval_loss", "eval_reward"), atol=1e-6)
        if mode in ("ddp", "zero2", "zero3"):
            saving, pieces = changes | {"train.checkpoint.save_steps": 9}, tmp_path / f"{mode}-pieces"
            assert len(train(saving | {"train.time_limit_minutes": 1e-9}, pieces, 2, task="rl")) == 1
            with open(pieces / "completions.jsonl", "a") as stream:  # as a crash after the checkpoint leaves it
                stream.write('{"step": 2}\n{"st')
            assert timeless(train(saving, pieces, 2, task="rl")) == timeless(lines)
            assert completions(pieces) == completions(tmp_path / mode)


def test_ranks_that_share_rows_give_one_ranks_step_with_lora(rl, tmp_path):
    settings = rl | LORA | {"rl.algorithm": "rloo", "rl.beta": 0.05, "train.max_steps": 1}
    settings |= {"train.global_batch_size": 2}
    settings |= {"rl.max_completion_length": 4, "train.checkpoint.save_hf_weights": False}
    expected = train(settings, tmp_path / "one", task="rl")
    lines = train(settings | {"train.accelerator.ulysses_size": 2}, tmp_path / "two", 2, task="rl")
    assert column(completions(tmp_path / "two"), "ids") == column(completions(tmp_path / "one"), "ids")
    assert_same_curve(lines, expected, names=("loss", "grad_norm", "reward", "entropy", "tokens"), atol=1e-6)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family, and with rows beyond the tokenizer's."""
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "llama", vocab_size=544)


@pytest.mark.parametrize(
    "options",
    [
        {"rewards": [function("blind")]},
        {"teacher_weight": 0.3, "temperature": 0.7, "beta": 0.2, "importance_sampling_level": "sequence"},
        e2e({"loss_type": "grpo", "mask_truncated_completions": True}),
    ],
    ids=["alone", "with rewards", "masked"],
)
def test_a_teachers_advantages_follow_the_formula(options, policy, teacher, rl, tmp_path):
    settings = rl | {f"rl.{name}": value for name, value in options.items()}
    (line,) = train(settings | {"rl.teacher_path": teacher, "train.max_steps": 1}, tmp_path, task="rl")
    student, tutor, tokenizer = (
        load_plain(policy).eval(),
        load_plain(teacher).eval(),
        AutoTokenizer.from_pretrained(policy),
    )
    rollouts, surrogates, advantages, gaps = completions(tmp_path), [], [], []
    for rollout in rollouts:
        prompt, ids = tokenizer.encode(rollout["prompt"]), rollout["ids"]
        if options.get("mask_truncated_completions") and ids[-1] not in STOPS:
            continue
        ours, theirs = (
            (
                model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / options.get("temperature", 1)
            ).log_softmax(-1)[range(len(ids)), ids]
            for model in (student, tutor)
        )
        gaps.append((theirs - ours).detach())
        advantage = rollout["advantage"] + options.get("teacher_weight", 1) * gaps[-1]
        advantage /= len(ids) * len(rollouts) if "loss_type" in options else line["target_tokens"]
        advantages.append(advantage)
        surrogates.append(-advantage * ours)
    torch.cat(surrogates).sum().backward()
    expected = {
        "loss": -torch.cat(advantages).sum().item(),
        "teacher_kl": -torch.cat(gaps).mean().item(),
        "grad_norm": torch.nn.utils.get_total_norm([x.grad for x in student.parameters()]).item(),
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert line.get("kl", 0) == pytest.approx(0, abs=1e-9)  # the reference is the policy, not the teacher


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(2, {}), e2e(2, ULYSSES), e2e(2, {"train.bitwise": True}), e2e(2, {"model.lora.enable": True})],
)
def test_teacher_kl_falls_on_one_rank_and_two_alike(ranks, more, teacher, rl, tmp_path):
    settings = (
        rl | more | {"rl.rewards": [], "rl.teacher_path": teacher, "train.max_steps": 16, "rl.num_generations": 8}
    )
    settings |= {"train.optimizer.lr": 2e-2, "train.optimizer.eps": 1e-3, "train.optimizer.lr_decay_style": "constant"}
    one = train(settings | {"train.accelerator.ulysses_size": 1}, tmp_path / "one", task="rl")
    two = train(settings | {"train.max_steps": 2}, tmp_path / "two", ranks, task="rl")
    kls = column(one, "teacher_kl")
    assert statistics.fmean(kls[-3:]) < (0.95 if "model.lora.enable" in more else 0.75) * statistics.fmean(kls[:3])
    assert_same_curve(two, one[:2], names=("loss", "grad_norm", "teacher_kl"), atol=1e-6)
    assert "reward" not in one[0] and "flat_share" not in one[0]


@pytest.mark.parametrize("algorithm", ["grpo", e2e("rloo")])
def test_a_step_whose_completions_are_all_masked_changes_nothing(algorithm, tiny, rl, tmp_path):
    changes = {"model.model_path": tiny, "rl.max_completion_length": 1, "rl.mask_truncated_completions": True}
    (line,) = train(
        rl | changes | {"rl.algorithm": algorithm, "rl.beta": 0.1, "train.max_steps": 1} | RATE_0, tmp_path, task="rl"
    )
    assert (line["cut_share"], line["loss"], line["grad_norm"]) == (1, 0, 0)
    assert line["kl"] == (0 if algorithm == "grpo" else None)  # a share of the loss, or a mean over no tokens
