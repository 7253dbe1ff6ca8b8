"""What a run says about itself: the summary, the bar, its saves, and run.json."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
import tracemalloc
from contextlib import suppress
from importlib.metadata import version

import pytest
import torch

from isotrain.tasks import train_rl, train_text
from isotrain.training.edges.monitor import LogFile
from support import ROOT, SAMPLE, column, flags, metrics, write_jsonl
from support.models import load_plain
from support.ranks import attempt, spawn, train
from support.reference import base_settings
from support.rl import rl_settings, save_policy

OUT = "train.checkpoint.output_dir"


def test_the_summary_tells_the_truth(tiny, tmp_path):
    changes = {"model.lora.enable": True, "model.lora.quantize": "nf4", "model.lora.target_modules": "q_proj"}
    changes |= {"data.eval_fraction": 0.2, "data.max_seq_len": 256, "train.checkpoint.save_steps": 5, OUT: tmp_path}
    changes["train.micro_batch_size"] = 2
    outcome = attempt(base_settings(tiny, SAMPLE / "train.jsonl", train__num_train_epochs=1) | changes, 2)
    assert outcome.status == 0, outcome.output
    summary = dict(re.findall(r"^ +(\w+): (.*)$", outcome.output, re.MULTILINE))
    lines = metrics(tmp_path)

    trained = 2 * 16 * (32 + 32) + 3 * 32  # with the rows of three special tokens
    assert summary["Parameters"].startswith(
        f"{load_plain(tiny).num_parameters() + trained:,}, of which {trained:,} train"
    )
    assert str(tiny) in summary["Model"] and summary["Folder"] == str(tmp_path)
    assert summary["Device"] == "2 x CPU, in fp32" and "ZeRO-3" in summary["Layout"]
    held = 283 - sum(column(lines, "samples"))
    assert summary["Data"] == f"chats from the columns messages; template chatml; {held} of 283 rows held out"
    steps, tokens = re.match(r"about (\d+), of about ([\d,]+) tokens", summary["Steps"]).groups()
    assert int(steps) == pytest.approx(len(lines), abs=2) and tokens == f"{lines[0]['tokens']:,}"
    assert re.findall(r"Saved \S+_(\d+)\.", outcome.output) == [*map(str, range(5, len(lines), 5)), str(len(lines))]


def test_a_log_is_cut_back_and_completed_without_being_held_in_memory(tmp_path):
    path = write_jsonl(tmp_path / "metrics.jsonl", [{"step": step, "loss": 1.5} for step in range(1, 5001)])
    tracemalloc.start()
    log = LogFile(path, last_step=4000, unlogged=[{"step": 4000, "loss": 0.0}])
    log.write(syncs=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 and metrics(tmp_path)[-1] == {"step": 4000, "loss": 1.5}

    log = LogFile(path, last_step=4001, unlogged=[{"step": 4001, "loss": 2.0}])
    log.write(syncs=False)
    log.add(4001, [{"loss": 2.0, "eval_loss": 3.0}])
    log.write(syncs=True)
    log.close()
    assert metrics(tmp_path)[3999:] == [{"step": 4000, "loss": 1.5}, {"step": 4001, "loss": 2.0, "eval_loss": 3.0}]


def on_a_terminal(task, argv, path):
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    shown = []

    def read():
        with suppress(OSError):  # which is how the end shows
            shown.extend(iter(lambda: os.read(reader, 4096), b""))

    thread = threading.Thread(target=read)
    thread.start()
    with open(writer, "w") as sys.stderr:
        {"text": train_text, "rl": train_rl}[task].main(argv)
    sys.stderr = sys.__stderr__
    thread.join(10)
    path.write_bytes(b"".join(shown))


@pytest.mark.parametrize(("task", "metric"), [("text", "loss"), ("rl", "reward")])
def test_the_bar_shows_steps_epoch_rate_and_a_smoothed_metric(task, metric, settings, tmp_path):
    if task == "rl":
        settings = rl_settings(save_policy(tmp_path / "policy"), tmp_path)
    outcome = spawn(1, on_a_terminal, task, flags(settings | {OUT: tmp_path / "run"}), tmp_path / "shown")
    assert outcome.status == 0, outcome.output
    shown = (tmp_path / "shown").read_text()
    lines = metrics(tmp_path / "run")
    weights = [0.9**age for age in reversed(range(len(lines)))]
    average = sum(weight * line[metric] for weight, line in zip(weights, lines, strict=True)) / sum(weights)
    steps, epoch = f"step {len(lines)}/{len(lines)}", f"epoch {lines[-1]['epoch']:.2f}"
    assert re.search(rf"100%.*{steps}, {epoch}, {metric} {average:.3f}, [\d,]+ tok/s", shown), shown
    assert " tensors" in shown and re.search(rf"step 1/~?{len(lines)},", shown)


def test_run_json_has_the_versions_and_commits_of_every_launch(settings, tmp_path):
    settings = settings | {"train.checkpoint.save_steps": 1, "train.max_steps": 1}
    train(settings, tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["versions"]["torch"] == torch.__version__  # which names the build, as its package may not
    for package in ("transformers", "isotrain"):
        assert record["versions"][package] == version(package)
    if (ROOT / ".git").exists():
        head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
        assert record["commits"]["isotrain"].removesuffix("-dirty") == head

    record["versions"]["torch"] = "2.0"
    (tmp_path / "run.json").write_text(json.dumps(record))
    train(settings | {"train.max_steps": 2}, tmp_path)
    later = json.loads((tmp_path / "run.json").read_text())
    assert later["versions"]["torch"] == torch.__version__
    assert [launch["versions"]["torch"] for launch in later["earlier_launches"]] == ["2.0"]
