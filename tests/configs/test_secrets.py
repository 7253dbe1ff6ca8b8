"""A URL's password and signature reach no disk and no terminal."""

import logging
import sys

import pytest
from tqdm.contrib.logging import logging_redirect_tqdm

from isotrain.common.errors import UserError, brief, reason, start_logging
from isotrain.common.secrets import redact
from isotrain.configs import Config, load_config
from isotrain.configs.loader import dump_config
from isotrain.tasks.cli import main
from support import SAMPLE, flags, metrics
from support.hub import MockHub
from support.ranks import attempt, command, train
from support.reference import base_settings


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:SECRET@host:80/a.jsonl?sig=SECRET&x=1", "https://host:80/a.jsonl"),
        ("HTTPS://SECRET@host/a?SECRET", "HTTPS://host/a"),
        ("https://me@lab.org:SE@CRET@host/a@b", "https://host/a@b"),
        ("ftp://me:SE/C?R ET@host/a", "ftp://host/a"),
        ("https://host?who=me@lab.org&sig=SECRET", "https://host"),
        ("https://host/a?name='x'&sig=SECRET", "https://host/a"),
        ("az://box/a.parquet?sig=SECRET", "az://box/a.parquet"),
        ("zip://*.jsonl::https://me:SECRET@host/a.zip?SECRET", "zip://*.jsonl::https://host/a.zip"),
        (
            "403, url='http://[::1]:80/a?sig=SECRET'. Or http://b/c?SECRET: no",
            "403, url='http://[::1]:80/a'. Or http://b/c: no",
        ),
    ],
)
def test_secrets_are_removed(text, shown):
    assert redact({"key": [text, (text, 1)]}) == {"key": [shown, (shown, 1)]}
    assert redact(shown) == str(UserError(text)) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/owner/set@v1/data",
        "s3://bucket/part-?.parquet",
        "abfs://box@account.dfs.core.windows.net/a",
        "http://host:8080/a@b",
        "Can't read http://host: write to me@lab.org",
        "data/what?x=1@2",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


def test_a_url_is_not_cut_in_the_middle_of_its_password():
    url = "https://me:" + "SECRET" * 100 + "@host/a"
    assert "SECRET" not in brief(url) + reason(OSError(url))


def test_a_traceback_in_any_thread():
    script = """if True:
        import os, sys, threading
        from isotrain.common.errors import start_logging
        def fail():
            raise OSError(os.environ["URL"])
        start_logging(sys.stdout)
        thread = threading.Thread(target=fail)
        thread.start(), thread.join(), fail()"""
    outcome = command([sys.executable, "-c", script], URL="https://me:SECRET@host/a?SECRET")
    assert outcome.output.count("in fail\n") == outcome.output.count("OSError: https://host/a\n") == 2
    assert outcome.status == 1 and "SECRET" not in outcome.output


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    """Gives a signed URL for a file of the sample."""
    with MockHub(tmp_path_factory.mktemp("cache")) as server:
        server.push("owner/set", SAMPLE)
        address = server.url.removeprefix("http://")
        yield lambda name, key="1": f"http://me:SECRET{key}@{address}/owner/set/resolve/main/{name}?sig=SECRET{key}"


def test_a_run_stores_none_and_resumes_with_a_renewed_signature(signed, tiny, tmp_path):
    run = tmp_path / "run"
    output = ""
    for key in "12":
        urls = [signed("train.jsonl", key), signed("validation.jsonl", key)]
        settings = base_settings(tiny, urls, data__weights=[1, 1], data__eval_path=urls, data__max_seq_len=128)
        settings |= {"train.max_steps": key, "train.checkpoint.save_steps": 1, "train.checkpoint.output_dir": run}
        if key == "2":
            settings["train.checkpoint.load_path"] = run / "checkpoints" / "global_step_1"
        outcome = attempt(settings)
        assert outcome.status == 0, outcome.output
        output += outcome.output
    assert "SECRET" not in output and "Resuming" in output and metrics(run)[-1]["step"] == 2
    assert [line for line in output.splitlines() if "Changed" in line and "max_steps" not in line] == []
    assert not holders_of(run, b"SECRET")


def holders_of(folder, secret):
    return [path.name for path in folder.rglob("*") if path.is_file() and secret in path.read_bytes()]


def test_the_runs_recipe_leaves_them_to_the_environment(signed, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_URL", signed("train.jsonl"))
    (tmp_path / "mine.yaml").write_text("data:\n  train_path: ${oc.env:MY_URL}\n")
    settings = {"model.model_path": tiny, "data.eval_path": signed("validation.jsonl"), "data.max_seq_len": 128}
    config = load_config(Config, [str(tmp_path / "mine.yaml"), *flags(settings)])
    stored = tmp_path / "config.yaml"
    stored.write_text(dump_config(config))
    assert not holders_of(tmp_path, b"SECRET")
    with pytest.raises(UserError, match="HIDDEN_2 is not set"):
        load_config(Config, [str(stored)])
    monkeypatch.setenv("HIDDEN_2", signed("validation.jsonl"))
    assert load_config(Config, [str(stored)]) == config


def test_a_stored_recipe_that_has_one_goes_on_resuming(signed, tiny, tmp_path):
    url = signed("train.jsonl")
    train(base_settings(tiny, url, train__max_steps=1, train__checkpoint__save_steps=1), tmp_path)
    recipe = tmp_path / "config.yaml"
    recipe.write_text(recipe.read_text().replace("${oc.env:HIDDEN_1}", url))  # as 65f366c wrote it
    for steps in (2, 3):
        assert len(train({"train.max_steps": steps}, tmp_path, recipe=[str(recipe)])) == steps
    assert holders_of(tmp_path, b"SECRET") == ["config.yaml"]


def test_a_key_of_the_environment_is_a_secret_in_any_value(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789abcdef")
    changes = {"train.wandb.name": "key=sk-0123456789abcdef", "train.max_steps": 1, "train.checkpoint.save_steps": 1}
    train(settings | changes, tmp_path)
    assert not holders_of(tmp_path, b"sk-0123456789abcdef")


@pytest.mark.parametrize(
    ("key", "name", "status"),
    [
        ("data.train_path", "train.jsonl", 0),
        ("data.train_path", "missing.jsonl", 2),
        ("data.train_path", "tokenizer.json", 2),
        ("data.eval_path", "train.jsonl", 0),
        ("model.tokenizer_path", "tokenizer.json", 2),
        ("data.chat_template", "missing.jinja", 2),
        ("data.max_seq_len", "train.jsonl", 2),
    ],
)
def test_inspect_and_its_messages(key, name, status, signed, capsys):
    settings = {"model.config_path": SAMPLE, "data.train_path": signed("train.jsonl"), key: signed(name)}
    assert main(["inspect", *flags(settings), "--limit", "5"]) == status
    output = "".join(capsys.readouterr())
    assert "127.0.0.1" in output and "SECRET" not in output


def test_the_log_is_as_safe_under_a_progress_bar(capsys, monkeypatch):
    logger = logging.getLogger("isotrain")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    start_logging(sys.stdout)
    with logging_redirect_tqdm([logger]):
        logger.warning("https://me:hunter2@example.org/a \x1b[2J")
    assert capsys.readouterr().out == "warning: https://example.org/a \\x1b[2J\n"
