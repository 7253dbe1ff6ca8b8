"""Bits per byte and `data.eval_tasks`, against plain transformers on one text or one choice at a time."""

import json
import math
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from isotrain.configs import UserError
from isotrain.tasks import train_text
from isotrain.training import language_model, token_loss
from support import SAMPLE, e2e, flags, metrics, real_data, write_jsonl
from support.models import load_plain, save_tiny_model
from support.ranks import attempt, spawn, train
from support.reference import base_settings, open_corpus

TEXTS = [f"Café {n} costs {'€' * (n % 4)}{n * 7}. 東京 is{' far' * n}." for n in range(13)]
WORDS = ["the", "capital", "of", "France", "is", "Paris", "what", "atlas", "From", "Spain"]
ULYSSES = {"train.accelerator.ulysses_size": 2}


@torch.no_grad()
def logprobs(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0, :-1].log_softmax(-1)


def nats(model, ids):
    return -logprobs(model, ids).gather(1, torch.tensor(ids[1:])[:, None]).sum().item()


def only_evaluating(model, **more):
    return base_settings(model, SAMPLE / "train.jsonl", train__max_steps=0, data__max_seq_len=128, **more)


def with_bos(folder, backend):
    backend.add_special_tokens(["<|endoftext|>"])
    bos = [("<|endoftext|>", backend.token_to_id("<|endoftext|>"))]
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=bos)
    backend.save(str(folder / "tokenizer.json"))


def like_sentencepiece():
    pieces = ["<|endoftext|>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁farCé", "▁f", "ar", "▁far"]
    merges = [("▁", "f"), ("a", "r"), ("▁f", "ar")]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.mark.parametrize(
    ("kind", "task", "ranks", "changes"),
    [
        ("bytes", "text", 2, ULYSSES),
        ("pieces", "text", 1, {"train.z_loss": 1}),
        ("bytes", "distill", 1, {}),
        e2e("bytes", "distill", 2, ULYSSES),
        e2e("pieces", "text", 3, {"train.bitwise": True}),
    ],
)
def test_bits_per_byte_are_the_texts_likelihood_over_its_bytes(kind, task, ranks, changes, tmp_path):
    source = save_tiny_model(tmp_path / "model")
    with_bos(source, like_sentencepiece() if kind == "pieces" else Tokenizer.from_file(str(SAMPLE / "tokenizer.json")))
    parts = {"first": TEXTS[:3], "second": TEXTS[3:]}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": x} for x in texts]) for name, texts in parts.items()]
    settings = only_evaluating(source, data__eval_path=paths) | {"data.train_path": paths[0]} | changes
    if task == "distill":
        settings["distill.teacher_path"] = source
    (line,) = train(settings, tmp_path / "run", ranks, task=task)

    model, tokenizer = load_plain(source), AutoTokenizer.from_pretrained(source)
    for suffix, texts in {"": TEXTS, "/first": parts["first"], "/second": parts["second"]}.items():
        bits = sum(nats(model, tokenizer.encode(text)) for text in texts) / math.log(2)
        assert line[f"eval_bits_per_byte{suffix}"] == pytest.approx(bits / len("".join(texts).encode()), rel=1e-5)


def test_a_piece_that_begins_within_a_character_counts_its_own_bytes(tmp_path):
    source = save_tiny_model(tmp_path / "model")
    with_bos(source, like_sentencepiece())
    path = write_jsonl(tmp_path / "text.jsonl", [{"text": "東京" * 5}])
    changes = {"data.train_path": path, "data.eval_path": path, "data.max_seq_len": 16}
    (line,) = train(only_evaluating(source) | changes, tmp_path / "run")
    model, ids = load_plain(source), AutoTokenizer.from_pretrained(source).encode("東京" * 5)
    bits = (nats(model, ids[:16]) + nats(model, ids[16:])) / math.log(2)
    assert len(ids) == 32 and line["eval_bits_per_byte"] == pytest.approx(bits / 29, rel=1e-5)


def with_a_second_loss(argv):
    def objective(model, batch):
        result = language_model(model, batch)
        result.loss = result.loss + token_loss(model, batch, lambda logits, _: {"loss": logits.mean(-1)}).loss
        return result

    train_text.language_model = objective
    train_text.main(argv)


def test_an_objective_of_ones_own_leaves_bits_per_byte_as_they_are(tiny, tmp_path):
    path = write_jsonl(tmp_path / "text.jsonl", [{"text": TEXTS[5]}])  # so one rank has a dummy batch
    settings = only_evaluating(tiny) | {"data.train_path": path, "data.eval_path": path}
    outcome = spawn(2, with_a_second_loss, flags(settings | {"train.checkpoint.output_dir": tmp_path / "own"}))
    assert outcome.status == 0, outcome.output
    (ours,), (stock,) = metrics(tmp_path / "own"), train(settings, tmp_path / "stock")
    assert ours["eval_bits_per_byte"] == pytest.approx(stock["eval_bits_per_byte"], rel=1e-5)


def test_in_a_chat_only_the_answers_text_counts(tiny, tmp_path):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "In 東京."}]
    path = write_jsonl(tmp_path / "chat.jsonl", [{"messages": chat}])
    train(base_settings(tiny, path, train__max_steps=1), tmp_path / "first")  # it gains the template's tokens
    (line,) = train(only_evaluating(tmp_path / "first/model", data__eval_path=path), tmp_path / "run")
    model, tokenizer = load_plain(tmp_path / "first/model"), AutoTokenizer.from_pretrained(tmp_path / "first/model")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    expected = nats(model, prompt + tokenizer.encode("In 東京.")) - nats(model, prompt)
    assert line["eval_bits_per_byte"] == pytest.approx(expected / math.log(2) / 10, rel=1e-4)


def write_tasks(folder, source):
    """Returns the files, and each one's accuracy. Some choices begin alike, and one may be the start of another."""
    model, tokenizer, rng = load_plain(source), AutoTokenizer.from_pretrained(source), random.Random(0)

    def phrase(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    choices, words, hits = [], [], {"choices": [], "words": []}
    for number in range(41):
        query, start = phrase(9) + "?" + "\n" * (number % 3 == 0), rng.choice(["", phrase(2) + " "])
        answers = list(dict.fromkeys([start + phrase(2) for _ in range(rng.randint(1, 4))] + [start + "Rome"]))
        losses = [nats(model, tokenizer.encode(f"{query} {answer}")) for answer in answers]
        gold = losses.index(min(losses)) if number % 4 else losses.index(max(losses))
        choices.append({"query": query, "choices": answers, "gold": float(gold) if number % 5 else gold})
        hits["choices"].append(losses[gold] == min(losses))

    while sum(hits["words"]) < 5:  # the model's own word, where it is one, or that word with more to it
        ids = tokenizer.encode(context := phrase(9))
        token = int(logprobs(model, [*ids, 0])[-1].argmax())
        word = tokenizer.decode([token])
        if word.startswith(" ") and word[1:].isalpha() and tokenizer.encode(context + word) == [*ids, token]:
            for answer in (word[1:], word, word + " Paris", "Paris"):
                whole = tokenizer.encode(f"{context} {answer.lstrip()}")
                words.append({"context": context, "continuation": answer})
                hits["words"].append(logprobs(model, whole).argmax(-1)[len(ids) - 1 :].tolist() == whole[len(ids) :])
    paths = [write_jsonl(folder / "choices.jsonl", choices), write_jsonl(folder / "words.jsonl", words)]
    return paths, {f"eval_task/{name}": sum(of_task) / len(of_task) for name, of_task in hits.items()}


@pytest.mark.parametrize(
    ("family", "task", "ranks", "changes"),
    [
        ("qwen3", "text", 3, {}),
        ("qwen3", "text", 2, ULYSSES),
        ("bloom", "text", 1, {}),
        e2e("lfm2", "text", 2, ULYSSES),
        e2e("qwen3_moe", "text", 2, {"train.accelerator.ep_size": 2}),
        e2e("gemma2", "text", 2, {"train.bitwise": True}),
        e2e("qwen3", "text", 1, {"train.torch_compile.enable": True}),
        e2e("qwen3", "dpo", 2, {"data.train_path": SAMPLE / "pairs.jsonl"}),
    ],
)
def test_accuracy_is_that_of_each_choice_alone(family, task, ranks, changes, tmp_path):
    source = save_tiny_model(tmp_path / "model", family)
    paths, expected = write_tasks(tmp_path, source)
    assert all(0.2 < accuracy < 0.9 for accuracy in expected.values())
    (line,) = train(only_evaluating(source, data__eval_tasks=paths) | changes, tmp_path / "run", ranks, task=task)
    assert {name: value for name, value in line.items() if "task" in name} == pytest.approx(expected)


def test_tasks_leave_training_as_it_is_and_can_choose_the_best_step(tiny, settings, tmp_path):
    paths, _ = write_tasks(tmp_path, tiny)
    plain = train(settings, tmp_path / "plain")
    watching = {"data.eval_tasks": paths, "train.eval_steps": 1, "train.checkpoint.keep_best": "eval_task/choices"}
    lines = train(settings | watching, tmp_path / "run")
    assert [line["loss"] for line in lines] == [line["loss"] for line in plain]
    best = max(lines, key=lambda line: line["eval_task/choices"])
    assert json.loads((tmp_path / "run/run.json").read_text())["best"]["step"] == best["step"]


def questions_of(path, length=64):
    settings = base_settings(SAMPLE, SAMPLE / "train.jsonl", data__eval_tasks=path, data__max_seq_len=length)
    (task,) = open_corpus(settings)[1].eval_tasks.values()
    return task.questions


def test_a_long_prompt_keeps_its_end(tmp_path, warnings):
    row = {"context": "Spain " * 50 + "is the capital of", "continuation": "France"}
    (question,) = questions_of(write_jsonl(tmp_path / "long.jsonl", [row]), 16)
    assert question.ids.tolist() == AutoTokenizer.from_pretrained(SAMPLE).encode(" ".join(row.values()))[-16:]
    assert any("1 of 1 prompts lose their start" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Plain."}, "query, choices and gold"),
        ({"query": "Which?", "choices": ["a", "b"], "gold": 2}, "from 0 to 1"),
        ({"query": "Which?", "choices": ["a", "b"], "gold": -1}, "from 0 to 1"),
        ({"query": "Which?", "choices": ["a", "b"], "gold": True}, "from 0 to 1"),
        ({"query": "Which?", "choices": ["a", "b"], "gold": None}, "from 0 to 1"),
        ({"query": "Which?", "choices": "a or b", "gold": 0}, "list of two"),
        ({"query": "Which?", "choices": ["a", " "], "gold": 0}, "isn't blank"),
        ({"context": None, "continuation": "a"}, "isn't blank"),
        ({"context": "So", "continuation": "far " * 99}, "Raise data.max_seq_len"),
    ],
)
def test_a_broken_question_is_refused_with_its_line(row, cause, tmp_path):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        questions_of(write_jsonl(tmp_path / "task.jsonl", [{"context": "So", "continuation": "far"}, row]))


@pytest.mark.parametrize(("name", "count"), [("arc_easy", 2376), ("piqa", 1838), e2e("lambada_openai", 5153)])
def test_published_tasks_are_read_whole(name, count):
    assert len(questions_of(real_data(f"{name}.jsonl"), 2048)) == count


def test_a_reward_model_has_no_tasks(tiny):
    settings = base_settings(tiny, SAMPLE / "pairs.jsonl", data__eval_tasks="task.jsonl")
    attempt(settings, task="reward").assert_refused("data.eval_tasks")
