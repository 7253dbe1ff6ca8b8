"""What a user sees of a run that goes wrong, and of the rest that isn't the curve."""

import json
import logging
import os
from collections import Counter

import pytest
import torch

from isotrain.common.errors import start_logging
from isotrain.data.edges.tail import full_steps
from isotrain.data.stream import Stream
from isotrain.tasks import train_text
from support import SAMPLE, column, flags, hub_model, metrics, real_data, write_jsonl
from support.data import samples_of
from support.ranks import attempt, spawn, train
from support.reference import base_settings, open_corpus, token_rows

OUT = "train.checkpoint.output_dir"


def test_a_broken_row_on_one_rank_stops_all_with_one_message(tiny, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*token_rows(401), {"input_ids": "oops"}])
    settings = base_settings(tiny, path, data__shuffle=False, train__checkpoint__save_steps=999)
    settings |= {"data.max_seq_len": 384, "train.micro_batch_size": 2, OUT: tmp_path / "run"}
    attempt(settings, 2).assert_refused("rows.jsonl, line 402", "data.skip_bad_rows")
    (saved,) = tmp_path.glob("run/checkpoints/*")
    assert saved.name == f"global_step_{len(metrics(tmp_path / 'run'))}"
    outcome = attempt(settings | {"data.skip_bad_rows": True, "train.checkpoint.load_path": saved})
    assert outcome.status == 0 and "Data: 1 broken rows skipped" in outcome.output
    assert sum(column(metrics(tmp_path / "run"), "samples")) == 401


def test_broken_evaluation_data_shows_before_training(settings, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*token_rows(100), {"input_ids": "oops"}])
    outcome = attempt(settings | {"data.eval_path": path, OUT: tmp_path / "run"}, 2)
    outcome.assert_refused("rows.jsonl, line 101")
    assert "step 1" not in outcome.output


def test_data_that_fits_one_step_is_learned_despite_a_warm_up(tiny, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", token_rows(3))
    settings = base_settings(tiny, path, train__optimizer__lr_warmup_ratio=0.03, data__eval_path=path)
    outcome = attempt(settings | {OUT: tmp_path / "run"})
    (line,) = metrics(tmp_path / "run")
    assert line["eval_loss"] < line["loss"] - 0.1
    assert "fits one step" in outcome.output and "evaluation is not held out" in outcome.output


def test_tokenised_chats_export_their_template_and_their_stop_token(tiny, tmp_path):
    samples, _, tokenizer = samples_of(SAMPLE / "train.jsonl")
    rows = [{"input_ids": x.ids.tolist(), "labels": x.labels.tolist()} for x in samples]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    train(base_settings(tiny, path, data__chat_template="chatml", train__max_steps=1), tmp_path / "run")
    stops = json.loads((tmp_path / "run/model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]
    assert "<|im_start|>" in (tmp_path / "run/model/chat_template.jinja").read_text()


def log_into_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as stream:
        start_logging(stream)
        logging.getLogger("isotrain").info("Stopped.")


def test_messages_outlive_the_reader_of_a_pipe():
    outcome = spawn(1, log_into_a_closed_pipe)
    assert (outcome.status, outcome.output) == (0, "Stopped.\n")


def out_of_memory(argv):
    def objective(model, batch):
        raise torch.OutOfMemoryError

    train_text.language_model = objective
    train_text.main(argv)


def test_running_out_of_memory_names_the_settings_to_try(settings, tmp_path):
    spawn(2, out_of_memory, flags(settings | {OUT: tmp_path})).assert_refused("micro_batch_size")


@pytest.mark.parametrize("length", [{}, {"train.max_steps": 5}])
def test_a_run_with_nothing_to_learn_fails(length, tiny, tmp_path):
    settings = base_settings(tiny, SAMPLE / "validation.jsonl", data__max_seq_len=4) | length | {OUT: tmp_path}
    attempt(settings, 2).assert_refused("nothing to learn", "not fitting data.max_seq_len")
    assert not (tmp_path / "model").exists()


def test_several_evaluation_sets_are_reported_by_name(settings, tmp_path):
    rows = {"small": token_rows(2, seed=1), "large": token_rows(30, seed=2)}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", part) for name, part in rows.items()]
    line = train(settings | {"data.eval_path": paths, "train.max_steps": 1}, tmp_path / "run", 2)[-1]
    counts = {name: sum(x != -100 for row in part for x in row["labels"]) for name, part in rows.items()}
    assert line["eval_loss/small"] != line["eval_loss/large"]
    assert line["eval_loss"] == pytest.approx(
        sum(line[f"eval_loss/{x}"] * counts[x] for x in rows) / sum(counts.values())
    )


def test_the_schedule_follows_the_data_when_steps_are_not_set(tiny, tokens, tmp_path):
    settings = base_settings(tiny, tokens, data__packing=False, train__optimizer__lr_decay_style="linear")
    lines = train(settings | {"train.num_train_epochs": 0.4, "train.optimizer.lr": 6e-3}, tmp_path)
    assert column(lines, "lr")[:6] == pytest.approx([6e-3, 5e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    assert len(lines) == 6


def test_the_resolved_recipe_repeats_the_run(settings, tmp_path):
    first = train(settings | {"train.max_steps": 2}, tmp_path / "a")
    assert column(train({}, tmp_path / "b", recipe=[str(tmp_path / "a" / "config.yaml")]), "loss") == column(
        first, "loss"
    )
    fields = {
        "step",
        "epoch",
        "loss",
        "grad_norm",
        "lr",
        "samples",
        "tokens",
        "target_tokens",
        "step_seconds",
        "data_seconds",
    }
    fields.add("tokens_checksum")
    assert set(first[0]) == fields | {"total_tokens", "token_accuracy", "tokens_per_second", "peak_memory_gib"}


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("name", "rows", "has_tools"),
    [
        ("c4_en_1000.jsonl", 1000, False),
        ("no_robots_test_messages.jsonl", 500, False),
        ("alpaca_en.json", 999, False),
        ("gsm8k_test.jsonl", 1319, False),
        ("gsm8k_train_first2000.jsonl", 2000, False),
        ("gsm8k_test_save_to_disk", 1319, False),
        ("glaive_toolcall_sharegpt_en.json", 300, True),
        ("reasoning_tool_use_content_parts.jsonl", 50, True),
        ("stock_openai_toolcalls.jsonl", 86, True),
    ],
)
def test_real_files_train_by_their_path_alone(name, rows, has_tools, tiny, tmp_path):
    """With SmolLM2's own tokenizer and template. Whatever happens to a row is counted."""
    settings = {"model.model_path": tiny, "model.tokenizer_path": hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")}
    settings |= {"data.train_path": real_data(name)} | ({"data.chat_template": "chatml"} if has_tools else {})
    assert len(train(settings | {"train.max_steps": 1, "train.global_batch_size": 1}, tmp_path)) == 1
    config, corpus = open_corpus(settings)
    seen, counts = 0, Counter()
    for step in full_steps(Stream(corpus, config.train, range(8))):
        seen, counts = seen + sum(item.piece == 0 for item in step.taken), counts + step.counts
        if not step.has_more:
            break
    print(name, seen, dict(counts))
    assert seen + counts["too_long"] == rows == counts.pop("read")
    assert counts.keys() <= {"split", "cut", "too_long", "lost_tokens"}


def test_a_key_that_does_nothing_is_named(settings, tmp_path):
    outcome = attempt(settings | {"model.lora.rank": 4, "model.lora.alpha": 32, "train.max_steps": 1, OUT: tmp_path}, 2)
    assert outcome.status == 0 and outcome.output.count("does nothing") == 1
    assert "model.lora.rank does nothing here, since model.lora.enable is false" in outcome.output
