"""Loggers that fail, hang or lose their reader. wandb is the real one, offline."""

import http.server
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from isotrain.checkpoint.store import list_checkpoints
from isotrain.tasks import train_text
from isotrain.training.options import dashboards
from support import ROOT, e2e, flags, metrics
from support.ranks import Job, spawn

OUT = "train.checkpoint.output_dir"
UNTIL_STOPPED = {"train.max_steps": 10**6, "train.checkpoint.save_steps": 10**5, "train.wandb.enable": True}


@pytest.fixture(autouse=True)
def no_reports_from_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            for child in map(int, path.read_text().split()):
                found += [child, *descendants(child)]
    return found


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):  # wandb's helper starts short-lived processes too
            os.kill(pid, number)


def impatient(argv):
    dashboards.START_SECONDS, dashboards.CLOSE_SECONDS = 60, 3
    train_text.main(argv)


def test_sigterm_to_every_process_saves(settings, tmp_path):
    job = Job(1, (__file__, "impatient"), flags(settings | UNTIL_STOPPED | {OUT: tmp_path}))
    job.wait_for(lambda: "step 2 " in job.output)
    helpers = descendants(job.processes[0].pid)
    send(signal.SIGTERM, helpers)
    steps = job.output.count("| step")
    job.wait_for(lambda: job.output.count("| step") > steps + 5)  # a real step is slower than the helper's exit
    send(signal.SIGTERM, [process.pid for process in job.processes])
    outcome = job.wait(60)
    assert helpers and outcome.status == 0 and "Traceback" not in outcome.output, outcome.output
    assert list(list_checkpoints(tmp_path / "checkpoints")) == [len(metrics(tmp_path))]


def launch(settings, **streams):
    """Starts an interpreter of its own, which unlike a forked rank runs its exit hooks."""
    code = "from isotrain.training.options import dashboards as d; d.CLOSE_SECONDS = 3; d.START_SECONDS = 60; "
    code += "import sys; "
    code += "from isotrain.tasks.train_text import main; main(sys.argv[1:])"
    environment = os.environ | {"WANDB_MODE": "offline", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment["OMP_NUM_THREADS"] = "1"
    environment.pop("PYTHONUNBUFFERED", None)
    return subprocess.Popen([sys.executable, "-c", code, *flags(settings)], cwd=ROOT, env=environment, **streams)


def wait_for_steps(process, folder, count):
    deadline = time.monotonic() + 120
    while not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_bytes().count(b"\n") < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.e2e
@pytest.mark.parametrize("fate", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_helper_holds_up_neither_training_nor_the_exit(fate, settings, tmp_path):
    folder, helpers = tmp_path / "run", []
    with open(tmp_path / "log", "w") as log:
        process = launch(settings | UNTIL_STOPPED | {OUT: folder}, stdout=log, stderr=log)
    try:
        wait_for_steps(process, folder, 2)
        helpers = descendants(process.pid)
        send(fate, helpers)
        if fate != signal.SIGTERM:  # which SLURM sends to all at once
            wait_for_steps(process, folder, 30)
        process.terminate()
        status = process.wait(60)
    finally:
        process.kill()
        if fate == signal.SIGSTOP:
            send(signal.SIGKILL, helpers)
    output = (tmp_path / "log").read_text()
    assert helpers and status == 0 and "Traceback" not in output, output[-3000:]
    assert list(list_checkpoints(folder / "checkpoints")) == [len(metrics(folder))]


@pytest.mark.e2e
@pytest.mark.parametrize("stderr", [subprocess.STDOUT, subprocess.DEVNULL])
def test_a_pipe_whose_reader_has_gone_costs_nothing(stderr, settings, tmp_path):
    process = launch(
        settings | {OUT: tmp_path, "train.checkpoint.save_steps": 2}, stdout=subprocess.PIPE, stderr=stderr
    )
    process.stdout.close()
    try:
        assert process.wait(120) == 0
    finally:
        process.kill()
    assert list(list_checkpoints(tmp_path / "checkpoints")) == [2, 4] and (tmp_path / "model").exists()


def with_stuck_tensorboard(argv):
    """Its events go to a pipe that nobody has opened, so the write never returns."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    write = RecordWriter.write

    def stuck(self, data):
        if b"train/loss" in data:
            os.read(os.pipe()[0], 1)
        write(self, data)

    RecordWriter.write = stuck
    dashboards.CLOSE_SECONDS = 0.1
    train_text.main(argv)


@pytest.mark.parametrize("fault", ["a file in its folder's place", e2e("a write that hangs")])
def test_a_broken_tensorboard_costs_only_its_curves(fault, settings, tmp_path):
    function = with_stuck_tensorboard
    if fault == "a file in its folder's place":
        function = impatient
        (tmp_path / "runs").touch()
    changes = {OUT: tmp_path, "train.tensorboard.enable": True, "train.checkpoint.save_steps": 2}
    outcome = spawn(1, function, flags(settings | changes), timeout=60)
    assert outcome.status == 0 and outcome.output.count("Going on without TensorBoard") == 1, outcome.output
    assert list(list_checkpoints(tmp_path / "checkpoints")) == [2, 4] and (tmp_path / "model").exists()


def from_the_command_line(argv):
    sys.argv[1:] = argv
    train_text.main(argv)
    assert sys.argv[1:] == argv


def test_no_secret_of_a_url_reaches_wandb_or_a_checkpoint(settings, tokens, tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tokens.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/{tokens.name}"
        changes = {"data.train_path": f"http://user:hunter2@{place}?Signature=hunter2", "train.wandb.enable": True}
        changes |= {OUT: tmp_path, "train.checkpoint.save_steps": 4}
        outcome = spawn(1, from_the_command_line, flags(settings | changes))
        server.shutdown()
    assert outcome.status == 0 and "hunter2" not in outcome.output, outcome.output
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert f"--data.train_path=http://{place}".encode() in record.read_bytes()
    holders = {path.name for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()}
    assert holders <= {"config.yaml"}  # which has to repeat the run


def test_a_mistake_in_wandbs_settings_is_refused_at_the_start(settings, tmp_path):
    changes = {OUT: tmp_path, "train.wandb.enable": True, "train.wandb.project": "a/b"}
    spawn(1, impatient, flags(settings | changes)).assert_refused("wandb could not start", "a/b")


def on_a_terminal(argv, home):
    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        del os.environ[name]
    os.environ.update(HOME=home, NETRC=f"{home}/.netrc", TERM="xterm", WANDB_BASE_URL="http://127.0.0.1:1")
    sys.stdin = os.fdopen(pty.openpty()[1])
    sys.stderr.isatty = lambda: True
    train_text.main(argv)


def test_a_missing_login_is_refused_on_a_terminal_too(settings, tmp_path):
    changes = {OUT: tmp_path / "run", "train.wandb.enable": True}
    spawn(1, on_a_terminal, flags(settings | changes), str(tmp_path)).assert_refused("wandb login")
