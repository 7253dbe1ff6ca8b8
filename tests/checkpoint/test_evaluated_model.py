"""The export is the model that was trained, as plain transformers or peft loads it, and as `generate` prompts it."""

import json
import math
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from isotrain.tasks import cli
from support import SAMPLE, e2e, metrics, write_jsonl
from support.models import (
    OWN_TEMPLATE,
    differing_files,
    edit_json,
    load_plain,
    save_tiny_model,
    store_weights,
    stored_weights,
)
from support.ranks import train
from support.reference import base_settings, packed_plain_loop
from support.rl import function

OUT = "train.checkpoint.output_dir"
LORA = {"model.lora.enable": True}
CHAT = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Paris"}]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Rounding's noise averages out over the weights, so these models have 0.9M, of a real model's size of value.
REAL_ENOUGH = {"hidden_size": 192, "intermediate_size": 512, "head_dim": 48, "initializer_range": 0.04}
PAIRS = [
    {"prompt": f"The symbol for {name} is", "chosen": f" {right}, of course", "rejected": f" surely {wrong}"}
    for name, right, wrong in [("gold", "Au", "Go"), ("iron", "Fe", "Ir"), ("tin", "Sn", "Ti"), ("lead", "Pb", "Le")]
]


def answer_logprobs(model, tokenizer, prompt, answer):
    """Returns the log-probabilities of the answer's positions, and its tokens."""
    ids, start = torch.tensor([*tokenizer.encode(prompt + answer), 0]), len(tokenizer.encode(prompt))
    return model(ids[None]).logits[0, start - 1 : -1].double().log_softmax(-1), ids[start:]


def logprob(model, tokenizer, prompt, answer):
    logprobs, targets = answer_logprobs(model, tokenizer, prompt, answer)
    return logprobs.gather(1, targets[:, None]).sum()


@torch.no_grad()
def merit(task, folder, teacher):
    """What the task raises, by plain transformers."""
    tokenizer, total = AutoTokenizer.from_pretrained(folder), 0.0
    model = load_plain(folder, AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM).eval()
    for row in PAIRS:
        prompt, chosen, rejected = row.values()
        if task == "reward":
            scores = [model(torch.tensor([[*tokenizer.encode(prompt + x), 0]])).logits for x in (chosen, rejected)]
            total += scores[0] - scores[1]
        elif task == "dpo":
            total += logprob(model, tokenizer, prompt, chosen) - logprob(model, tokenizer, prompt, rejected)
        elif task == "distill":
            ours, theirs = (answer_logprobs(x, tokenizer, prompt, chosen)[0] for x in (model, load_plain(teacher)))
            total -= F.kl_div(ours, theirs, log_target=True, reduction="sum")
        elif task == "rl":  # the chance of the reward
            total += model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].double().softmax(-1)[:256].sum()
        else:
            total += logprob(model, tokenizer, prompt, chosen)
    return float(total)


@pytest.mark.parametrize(
    ("task", "lora", "dtype"),
    [
        ("dpo", False, "bf16"),
        e2e("dpo", True, "fp16"),
        e2e("text", False, "fp16"),
        e2e("distill", True, "fp32"),
        e2e("reward", True, "bf16"),
        e2e("rl", False, "bf16"),
    ],
)
def test_the_export_keeps_the_runs_gain_at_the_default_rate(task, lora, dtype, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", DTYPES[dtype], **REAL_ENOUGH)
    teacher = save_tiny_model(tmp_path / "teacher", "llama", seed=1)
    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS]
    settings = {"model.model_path": source, "model.lora.enable": lora, "train.precision": "fp32"}
    settings |= {"train.global_batch_size": 4, "train.max_steps": 20, "data.max_seq_len": 32}
    if task in ("dpo", "reward"):
        rows = PAIRS
    if task == "distill":
        settings["distill.teacher_path"] = teacher
    if task == "rl":
        settings |= {"rl.rewards": function("low_ids"), "rl.max_completion_length": 1, "rl.num_generations": 64}
        settings["train.micro_batch_size"] = 64
    settings["data.train_path"] = write_jsonl(tmp_path / "rows.jsonl", rows)
    train(settings, tmp_path / "run", task=task)
    began = source
    if lora:  # a merge of nothing must round nothing, and a reward model has a new head
        train(settings | {"train.optimizer.lr": 0, "train.max_steps": 1}, tmp_path / "start", task=task)
        assert task == "reward" or not differing_files(source, tmp_path / "start/model")
        began = tmp_path / "exact_start"
        assert cli.main(["export", str(tmp_path / "start"), str(began), "--dtype", "fp32"]) == 0

    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exact"), "--dtype", "fp32"]) == 0
    start, exact, exported = (merit(task, x, teacher) for x in (began, tmp_path / "exact", tmp_path / "run/model"))
    share = (exported - start) / (exact - start)
    print(f"\n{task}, {'LoRA' if lora else 'full'}, {dtype}: the export keeps {share:.1%} of {exact - start:.2g}")
    assert exact > start and 0.9 <= share <= 1.1
    assert {x.dtype for x in stored_weights(tmp_path / "run/model").values()} == {DTYPES[dtype]}


@pytest.mark.parametrize("lora", [False, e2e(True)])
def test_rounding_is_the_same_on_any_layout_and_for_both_names_of_a_tied_weight(lora, settings, tmp_path):
    source = save_tiny_model(tmp_path / "source", dtype=torch.bfloat16)
    stored = stored_weights(source)
    store_weights(source, stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()})
    settings = settings | {"model.model_path": source, "model.lora.enable": lora, "train.bitwise": True}
    settings |= {"train.optimizer.lr": 1e-5, "train.checkpoint.save_steps": 9, "train.max_steps": 1}
    train(settings, tmp_path / "one")
    train(settings, tmp_path / "two", 2)
    assert cli.main(["export", str(tmp_path / "one"), str(tmp_path / "again")]) == 0
    assert not differing_files(tmp_path / "one/model", tmp_path / "two/model")
    assert not differing_files(tmp_path / "one/model", tmp_path / "again")
    after = stored_weights(tmp_path / "again")
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("stored", "holds", "precision", "is_nearest"),
    [("bf16", "bf16", "bf16", True), ("fp32", "fp32", "fp32", True), ("fp32", "bf16", "fp32", False)],
)
def test_weights_round_to_nearest_only_where_that_loses_nothing(
    stored, holds, precision, is_nearest, settings, tmp_path
):
    source = save_tiny_model(tmp_path / "source", dtype=DTYPES[holds])
    load_plain(source).to(DTYPES[stored]).save_pretrained(source)
    changes = {"model.model_path": source, "train.precision": precision, "train.checkpoint.export_dtype": "bf16"}
    changes |= {"train.optimizer.lr": 1e-5, "train.checkpoint.save_steps": 9, "train.max_steps": 1}
    train(settings | changes, tmp_path / "run")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exact"), "--dtype", "fp32"]) == 0
    exact, exported = stored_weights(tmp_path / "exact"), stored_weights(tmp_path / "run/model")
    assert all(torch.equal(exported[key], exact[key].bfloat16()) for key in exact) == is_nearest


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3", 2, {}),
        e2e("llama", 3, {"train.gradient_checkpointing.enable": True}),
        e2e("gemma3_text", 2, {"train.accelerator.ulysses_size": 2}),
        e2e("gpt2", 2, {"train.accelerator.fsdp_config.fsdp_mode": "ddp"}),
        e2e("hyperclovax", 1, {}),
    ],
)
def test_lora_trains_the_rows_of_the_templates_tokens_as_peft_does(family, ranks, changes, tmp_path):
    source = save_tiny_model(tmp_path / "source", family)
    settings = base_settings(source, SAMPLE / "train.jsonl", data__max_seq_len=128, train__max_steps=3) | LORA | changes
    train(settings | {"train.optimizer.lr": 0, "train.max_steps": 1}, tmp_path / "start", ranks)
    assert differing_files(source, tmp_path / "start/model") == {"chat_template.jinja", "generation_config.json"}
    lines = train(settings | {"train.checkpoint.save_steps": 9}, tmp_path / "run", ranks)

    plain = peft.PeftModel.from_pretrained(load_plain(source), tmp_path / "start/adapter", is_trainable=True)
    expected = packed_plain_loop(plain, settings)
    for name in ("loss", "grad_norm"):
        assert [x[name] for x in lines] == pytest.approx([x[name] for x in expected], rel=1e-4)
    merged, adapted = load_plain(tmp_path / "run/model"), load_plain(source)
    moved = (merged.get_output_embeddings().weight != adapted.get_output_embeddings().weight).any(1)
    assert moved.nonzero().flatten().tolist() == [0, 1, 2]
    adapted = peft.PeftModel.from_pretrained(adapted, tmp_path / "run/adapter")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    for name, flags in [("model", []), ("adapter", ["--adapter"])]:
        assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / name), *flags]) == 0
        assert not differing_files(tmp_path / "run" / name, tmp_path / name)


@pytest.mark.parametrize("task", ["dpo", e2e("rl")])
def test_an_adapter_with_such_rows_goes_on_in_other_tasks(task, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", hidden_size=128)
    settings = base_settings(source, SAMPLE / "train.jsonl", data__max_seq_len=128, train__max_steps=2) | LORA
    train(settings | {"train.optimizer.lr": 5e-2}, tmp_path / "sft")
    settings |= {"model.lora.adapter_path": tmp_path / "sft/adapter", "data.train_path": SAMPLE / "pairs.jsonl"}
    if task == "rl":
        settings |= {"data.train_path": SAMPLE / "prompts.jsonl", "rl.rewards": function("low_ids"), "rl.beta": 0.1}
    lines = train(settings | {"train.optimizer.lr": 5e-2}, tmp_path / "run", 2, task=task)
    if task == "dpo":
        assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) != lines[-1]["loss"]
    else:
        assert lines[0]["kl"] < 1e-8 and max(line["logprob_gap"] for line in lines) < 1e-4


def test_a_model_that_knows_its_template_gets_a_plain_adapter(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    shutil.copy(SAMPLE.parents[1] / "data/rows/chatml.jinja", source / "chat_template.jinja")
    GenerationConfig(eos_token_id=[0, 2]).save_pretrained(source)
    train(base_settings(source, SAMPLE / "train.jsonl", train__max_steps=1) | LORA, tmp_path / "run")
    assert all(".lora_" in key for key in load_file(tmp_path / "run/adapter/adapter_model.safetensors"))


@torch.no_grad()
def test_a_reward_adapter_scores_alike_on_a_base_that_pads_with_its_eos(tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", pad_token_id=0)
    pairs = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    lines = train(
        base_settings(source, pairs, data__eval_path=pairs, train__max_steps=3) | LORA, tmp_path, task="reward"
    )
    base = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    for name, model in [
        ("adapter", peft.PeftModel.from_pretrained(base, tmp_path / "adapter")),
        ("model", AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")),
    ]:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / name)
        texts = [x["prompt"] + x[side] + tokenizer.eos_token for x in PAIRS for side in ("chosen", "rejected")]
        chosen, rejected = model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).T
        assert float((chosen - rejected).mean()) == pytest.approx(lines[-1]["eval_margin"], rel=1e-4)


@pytest.mark.parametrize("has_several", [False, True])
def test_the_runs_template_variables_are_the_exports_defaults(has_several, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(source)
    template = "\n{{ persona }}{% if brief %}!{% endif %}" + OWN_TEMPLATE
    tokenizer.chat_template = {"default": template, "tool_use": template} if has_several else template
    tokenizer.save_pretrained(source)
    variables = {"persona": 'A "café" %} {{ 1 + 1 }} \\n\'s \U0001f600\n', "brief": True}
    settings = base_settings(source, write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}]), data__max_seq_len=128)
    settings["train.max_steps"] = 1
    train(settings | LORA | {"data.chat_template_kwargs": json.dumps(variables)}, tmp_path / "run")
    for name in ("model", "adapter"):
        exported = AutoTokenizer.from_pretrained(tmp_path / "run" / name)
        for given in ({}, {"brief": False}):
            expected = tokenizer.apply_chat_template(CHAT, tokenize=False, **variables | given)
            assert exported.apply_chat_template(CHAT, tokenize=False, **given) == expected


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_fine_tuning_recipe_keeps_a_template_that_can_render_the_data(has_tools, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    (source / "chat_template.jinja").write_text(OWN_TEMPLATE)
    rows = [{"messages": [{"role": "user", "content": f"Where is {number}?"}, CHAT[1]]} for number in range(300)]
    if has_tools:  # far beyond the first rows
        rows[-1]["tools"] = [{"name": "locate", "description": "Finds it.", "parameters": {"type": "object"}}]
    settings = {"model.model_path": source, "data.train_path": write_jsonl(tmp_path / "chats.jsonl", rows)}
    settings |= {"train.max_steps": 2, "train.sample_eval_rows": 0, "train.sample_max_new_tokens": 128}
    settings["train.global_batch_size"] = 2
    train(settings, tmp_path / "run", recipe=["configs/text/finetune.yaml"])
    assert (AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == OWN_TEMPLATE) != has_tools

    if not has_tools:  # a run that began when the recipe said chatml
        old = {"data.chat_template": "chatml", "train.time_limit_minutes": 1e-9}
        train(settings | old, tmp_path / "old", recipe=["configs/text/finetune.yaml"])
        assert train(settings, tmp_path / "old", recipe=["configs/text/finetune.yaml"])[-1]["step"] == 2


@pytest.mark.parametrize("asked", [None, 4096])
def test_random_weights_fit_their_tokenizer(asked, tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", vocab_size=2048, eos_token_id=300, pad_token_id=301)
    settings = base_settings(None, write_jsonl(tmp_path / "text.jsonl", [{"input_ids": [301, 300, 5, 0]}]))
    settings |= {"model.config_path": source, "model.tokenizer_path": SAMPLE, "train.max_steps": 2}
    train(settings | ({"model.model_config.vocab_size": asked} if asked else {}), tmp_path / "run")
    model = load_plain(tmp_path / "run/model")
    assert model.config.vocab_size == (asked or 512) and model.get_input_embeddings().weight[301].any()
    for stored in (model.config, model.generation_config):
        assert (stored.eos_token_id, stored.pad_token_id) == (0, None)


def test_no_stale_export_passes_for_the_runs_result(settings, tmp_path, capsys):
    settings = settings | LORA | {"train.checkpoint.save_steps": 9, "train.max_steps": 1}
    first = train(settings, tmp_path)
    assert train(settings | {"train.checkpoint.export_dtype": "bf16"}, tmp_path) == first
    assert {x.dtype for x in stored_weights(tmp_path / "model").values()} == {torch.bfloat16}

    longer = settings | {"train.max_steps": 3}
    train(longer | {"train.time_limit_minutes": 1e-9}, tmp_path)
    assert sorted(x.name for x in tmp_path.glob("replaced-*/*")) == ["adapter", "adapter", "model", "model"]
    assert not (tmp_path / "model").exists() and not (tmp_path / "adapter").exists()
    assert cli.main(["generate", str(tmp_path), "--prompt", "a"]) == 2 and "has no export" in capsys.readouterr().err
    train(longer, tmp_path)
    assert "for 3 steps" in (tmp_path / "model/README.md").read_text() and len(metrics(tmp_path)) == 3


def test_generate_at_temperature_0_gives_the_likeliest_tokens(tmp_path, capsys):
    source = save_tiny_model(tmp_path / "source")
    edit_json(source / "generation_config.json", ["_from_model_config"], repetition_penalty=2.0, no_repeat_ngram_size=1)
    model, tokenizer = load_plain(source), AutoTokenizer.from_pretrained(source)
    ids = tokenizer.encode("The capital")
    for _ in range(30):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    answer = ids[-30:]
    assert len(set(answer)) < 30 and 0 not in answer
    assert cli.main(["generate", str(source), "--prompt", "The capital", "--max-new-tokens", "30"]) == 0
    assert capsys.readouterr().out == cli.printable(tokenizer.decode(answer, skip_special_tokens=True)) + "\n"


def test_nothing_but_what_loaders_read_leaves_a_local_source(settings, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    for name in ("hf_token.txt", "launch.sh", "upload.py", "config.yaml", "tokenizer_notes.txt"):
        (source / name).write_text("PRIVATE")
    (source / "LICENSE").write_text("Terms")
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: owner/older\n---\nPRIVATE scores")
    changes = {"model.model_path": source, "train.checkpoint.save_steps": 9, "train.max_steps": 1}
    train(settings | LORA | changes, tmp_path / "run")
    assert not [x for x in (tmp_path / "run").rglob("*") if x.is_file() and b"PRIVATE" in x.read_bytes()]

    checkpoint = tmp_path / "run/checkpoints/global_step_1"
    for name in ("hf_token.txt", "README.md"):  # as earlier releases stored them
        (checkpoint / "assets" / name).write_text("PRIVATE")
    assert cli.main(["export", str(checkpoint), str(tmp_path / "again")]) == 0
    assert {x.name for x in (tmp_path / "again").iterdir()} == {x.name for x in (tmp_path / "run/model").iterdir()}
    for folder, library in [("run/model", "transformers"), ("again", "transformers"), ("run/adapter", "peft")]:
        card = (tmp_path / folder / "README.md").read_text()
        assert "license: mit" in card and f"library_name: {library}" in card and "base_model" not in card
        assert (tmp_path / folder / "LICENSE").exists() and str(tmp_path) not in card
